#!/usr/bin/env bash
#SBATCH --job-name=preprocess
#SBATCH --array=0-15
#SBATCH --cpus-per-task=36
#SBATCH --mem-per-cpu=1G
#SBATCH --time=04:00:00
#SBATCH --requeue
#
# Tokenize a corpus of many files with an array of jobs. Each takes its own share of whole files.
#
#   export INPUT=/shared/corpus OUTPUT=/shared/data/web
#   sbatch examples/preprocess.sbatch
#   indexed verify "$OUTPUT"    # once all have ended: names any file that is missing
#
# The folder $OUTPUT is then the dataset, with no merge. Both may be s3:// URLs.
#
# A bad file fails alone, and its job's log names it. Mend it or add more files, and submit again: only what
# is left is done, also with an array of another size. To repeat only some jobs, keep the number of shards:
# `SHARDS=16 sbatch --array=3,7 examples/preprocess.sbatch`.
set -euo pipefail
: "${INPUT:?set it to a folder or glob}" "${OUTPUT:?set it to the folder of the dataset}"

indexed preprocess --input "$INPUT" --per-file --output-prefix "$OUTPUT" \
    --tokenizer "${TOKENIZER:-gpt2}" --append-eod --workers "$SLURM_CPUS_PER_TASK" \
    --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
