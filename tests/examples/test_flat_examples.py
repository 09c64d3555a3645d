import re

from tests.examples.test_examples import output_of


def test_babylm_layout(tmp_path):
    output = output_of("babylm.py", tmp_path)
    files = re.findall(r"^(.+): [1-9]\d+ tokens$", output, re.M)
    assert files == ["dev/email.bin", "dev/manual.bin", "train_10M/email.bin", "train_10M/manual.bin"]
    assert "inputs [8, 128], labels [8, 128], torch.int64" in output


def test_more_noise_recovers_fewer_ids(tmp_path):
    output = output_of("noisy_latents.py", tmp_path)
    clean, noisy, noisier = map(float, re.findall(r"recovered (.+)", output))
    assert "256 training and 32 validation rows" in output
    assert 1 == clean > noisy > noisier > 0.02
