#!/usr/bin/env bash
#SBATCH --job-name=preprocess
#SBATCH --array=0-15
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=1G
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Tokenize a corpus with an array of jobs, then join the shards once all have succeeded:
#
#   export INPUT=/shared/corpus OUTPUT=/shared/data/web
#   array=$(sbatch --parsable examples/preprocess.sbatch)
#   sbatch --array=0 --cpus-per-task=1 --dependency=afterok:$array examples/preprocess.sbatch merge
#
# A job that is requeued or submitted again goes on where it stopped. To repeat only some, keep the
# number of shards: `SHARDS=16 sbatch --array=3,7 examples/preprocess.sbatch`.
set -euo pipefail
: "${INPUT:?set it to a file, folder or glob}" "${OUTPUT:?set it to the prefix of the merged dataset}"

if [[ ${1:-} == merge ]]; then
    indexed merge --input "$OUTPUT-shards" --output-prefix "$OUTPUT"
else
    indexed preprocess --input "$INPUT" --output-prefix "$OUTPUT-shards/part" \
        --tokenizer "${TOKENIZER:-gpt2}" --append-eod --workers "$SLURM_CPUS_PER_TASK" \
        --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
fi
