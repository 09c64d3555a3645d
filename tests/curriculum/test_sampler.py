from collections import Counter
from itertools import islice

import numpy as np
import pytest

from indexed.curriculum import CurriculumSampler
from indexed.curriculum.files import ranking_tables
from indexed.errors import OptionError
from tests import deepspeed_oracle as oracle
from tests.resuming import check_resumes_at_every_step

SAMPLES = 1030
SCHEDULES = {
    "fixed_linear": {"total_curriculum_step": 30, "difficulty_step": 20},
    "fixed_root": {"total_curriculum_step": 40, "difficulty_step": 16, "root_degree": 2},
    "fixed_discrete": {"difficulty": [20, 60, 100], "max_step": [5, 17]},
    "custom": lambda step: [30, 70, 50, 90, 100, 10][min(step // 6, 5)],
}


@pytest.fixture(scope="module")
def metric(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    for seed, (name, top) in enumerate({"a": 100, "b": 100, "wide": 900}.items()):
        (folder / name).mkdir()
        for what, table in ranking_tables(np.random.default_rng(seed).integers(top, size=SAMPLES)).items():
            table.write(folder / name / f"{name}_{what}")

    def config(name="a", kind="value", schedule="fixed_linear", **changes):
        return {
            "index_to_sample_path": f"{folder}/{name}/{name}_index_to_sample",
            "index_to_metric_path": f"{folder}/{name}/{name}_index_to_metric",
            "difficulty_type": kind,
            "clustering_type": "schedule_based",
            "min_difficulty": 20,
            "max_difficulty": 100,
            "schedule_type": schedule,
            "schedule_config": SCHEDULES[schedule],
            **changes,
        }

    return config


def first(sampler, steps):
    return list(islice(sampler, steps))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["value", "percentile"])
@pytest.mark.parametrize("mix", ["one", "single cluster", "both", "two filters"])
def test_deepspeeds_sampler_on_our_files_gives_our_ids(tmp_path, metric, schedule, kind, mix):
    filtering, single = (
        metric("a", kind, schedule),
        metric("b", kind, schedule, clustering_type="single_cluster"),
    )
    metrics = {
        "one": {"a": filtering},
        "single cluster": {"b": single},
        "both": {"a": filtering, "b": single},
        "two filters": {"a": filtering, "b": metric("b", "percentile", "fixed_discrete")},
    }[mix]
    custom = {
        name: SCHEDULES["custom"] for name, config in metrics.items() if config["schedule_type"] == "custom"
    }
    shape = {"samples": SAMPLES, "micro": 3, "world": 2, "rank": 1, "accumulation": 2, "seed": 5}

    ours = CurriculumSampler(
        SAMPLES,
        metrics=metrics,
        micro_batch_size=3,
        world_size=2,
        rank=1,
        gradient_accumulation_steps=2,
        seed=5,
    )

    assert first(ours, 500) == oracle.sampled(metrics, tmp_path, steps=500, custom=custom, **shape)


def test_it_resumes_at_every_step(metric):
    def build(**options):
        metrics = {"a": metric(schedule="fixed_root", min_difficulty=1)}
        return CurriculumSampler(
            SAMPLES, metrics=metrics, micro_batch_size=40, gradient_accumulation_steps=2, **options
        )

    check_resumes_at_every_step(build, steps=40, samples_per_step=40)


def test_another_orders_state_is_refused(metric):
    state = CurriculumSampler(SAMPLES, metrics={"m": metric()}, micro_batch_size=4).state_dict()
    for config, field in ((metric("b"), "ranking by m"), (metric(min_difficulty=40), "pacing of m")):
        with pytest.raises(OptionError, match=field):
            CurriculumSampler(SAMPLES, metrics={"m": config}, micro_batch_size=4).load_state_dict(state)


def test_values_go_with_the_merged_file_too(metric):
    plain = metric("wide", max_difficulty=900)
    merged = plain | {"index_to_sample_path": plain["index_to_sample_path"] + "_percentile_merged"}
    streams = [
        first(CurriculumSampler(SAMPLES, metrics={"m": m}, micro_batch_size=8), 50) for m in (plain, merged)
    ]
    assert streams[0] == streams[1]


def test_a_tiny_cluster_fills_the_batch_evenly_and_no_extra_batch_is_served(metric):
    schedule = {"difficulty": [1, 100], "max_step": [1]}
    config = metric(kind="percentile", schedule="fixed_discrete", schedule_config=schedule, min_difficulty=1)
    sampler = CurriculumSampler(SAMPLES, metrics={"m": config}, micro_batch_size=103, num_epochs=2)
    batches = list(sampler)
    assert [len(batch) for batch in batches] == [103] * 20 == [103] * len(sampler)
    assert sorted(Counter(batches[0]).values()) == [10] * 7 + [11] * 3
    assert [sampler.difficulties(step) for step in (1, 2, 99)] == [{"m": 1}, {"m": 100}, {"m": 100}]


@pytest.mark.parametrize(
    ("changes", "samples", "cause"),
    [
        ({"schedule": "custom", "schedule_config": lambda step: -1}, SAMPLES, "raise min_difficulty"),
        ({"schedule_config": {}}, SAMPLES, "metric m: 'total_curriculum_step' is missing"),
        ({"kind": "rank"}, SAMPLES, "value or percentile"),
        ({}, SAMPLES + 1, "ranks 1,030 samples"),
    ],
)
def test_mistakes_are_named_at_once(metric, changes, samples, cause):
    with pytest.raises(OptionError, match=cause):
        CurriculumSampler(samples, metrics={"m": metric(**changes)}, micro_batch_size=4)
