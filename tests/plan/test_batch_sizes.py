"""How many photos the planner puts into a pass, and how many pictures it draws at once."""

import logging
import re

import pytest

from tests.plan.test_choice import plan  # noqa: F401
from tests.plan.test_continuing import copy_released
from trainer.plan import summary
from trainer.plan.advice import advice_after_running_out
from trainer.plan.duration import predict
from trainer.plan.memory import GIB
from trainer.plan.reuse import has_room_to_keep

LORA = {"rank": 4, "global_batch_size": 4}
PREVIEWS = {"rank": 4, "validation_prompt": ("sks on a beach", "sks in snow")}


@pytest.fixture
def classes(tmp_path):
    return {"rank": 4, "with_prior_preservation": True, "class_prompt": "a toy", "class_data_dir": str(tmp_path / "c")}


def passes(job):
    """Photos in each, and their number."""
    assert job.global_batch_size == job.settings.global_batch_size
    return job.settings.train_batch_size, job.settings.gradient_accumulation_steps


@pytest.mark.parametrize(("gib", "expected"), [(79, (4, 1)), (23, (2, 2)), (15, (1, 4))])
def test_a_unet_takes_as_many_as_leave_its_layout_and_a_fifth_of_the_gpu(plan, gib, expected):  # noqa: F811
    job = plan("sdxl", gib, **LORA)
    assert passes(job) == expected
    assert job.layout == plan("sdxl", gib, **LORA, train_batch_size=1).layout
    assert summary.memory(job)["gpu_peak_gib"] <= 0.8 * gib


@pytest.mark.parametrize(("batch", "ranks", "expected"), [(9, 1, (3, 3)), (7, 1, (1, 7)), (4, 2, (2, 1))])
def test_the_passes_of_all_ranks_are_equal(plan, batch, ranks, expected):  # noqa: F811
    assert passes(plan("sdxl", 39, slots=(ranks,), rank=4, global_batch_size=batch)) == expected


@pytest.mark.parametrize(
    "changes", [{"train_batch_size": 1}, {"gradient_accumulation_steps": 4}, {"lora_dropout": 0.1}], ids=str
)
def test_passes_stay_where_the_user_chose_them_or_dropout_is_drawn_for_each(plan, changes):  # noqa: F811
    assert passes(plan("sdxl", 79, **LORA | changes)) == (1, 4)


def test_nodes_with_different_cards_plan_the_same_passes(plan):  # noqa: F811
    assert {passes(plan("sdxl", gib, slots=(1, 1), **LORA)) for gib in (15, 79)} == {(1, 2)}


def test_a_transformer_takes_one_photo_a_pass(plan):  # noqa: F811
    assert passes(plan("sd35", 79, **LORA)) == (1, 4)


@pytest.mark.parametrize(
    ("stored", "gib", "expected"), [(1, 79, (1, 4)), (2, 79, (2, 2)), (3, 79, (4, 1)), (4, 23, (2, 2))]
)
def test_a_run_that_has_begun_keeps_its_passes_if_they_fit(plan, tmp_path, stored, gib, expected):  # noqa: F811
    copy_released(tmp_path / "output", train_batch_size=stored)
    assert passes(plan("sdxl", gib, **LORA)) == expected


@pytest.mark.parametrize(
    ("gib", "changes", "expected"),
    [
        (79, {}, 4),
        (23, {}, 2),
        (15, {}, 1),
        (79, {"num_validation_images": 1}, 2),
        (79, {"slots": (8,)}, 1),
        (79, {"slots": (1, 1)}, 1),
        (79, {"sample_batch_size": 1}, 1),
        (79, {"validation_prompt": ()}, 1),
        (79, {"validation_prompt": (), "export_prompt": ("sks",), "export_num_images": 3}, 3),
    ],
    ids=str,
)
def test_a_unet_draws_up_to_four_at_once_if_it_has_so_many_and_the_room(plan, gib, changes, expected):  # noqa: F811
    assert plan("sdxl", gib, **PREVIEWS | changes).settings.sample_batch_size == expected


def test_missing_class_images_are_drawn_together_and_take_less_time(plan, classes):  # noqa: F811
    together, alone = (predict(plan("sdxl", 79, **classes, **each)) for each in ({}, {"sample_batch_size": 1}))
    assert together["class images"] / alone["class images"] == pytest.approx(0.97 / 1.19, rel=0.15)


def test_the_log_and_the_advice_name_flags_that_give_the_memory_back(plan, caplog):  # noqa: F811
    caplog.set_level(logging.INFO)
    larger = plan("sdxl", 79, **LORA | PREVIEWS)
    more, flags = re.search(
        r"train on 4 and draw 4 at a time, .* ([\d.]+) GiB more than with (.*)\.", caplog.text
    ).groups()
    assert flags in advice_after_running_out(larger)
    caplog.clear()
    single = plan("sdxl", 79, **LORA | PREVIEWS, **dict.fromkeys(re.findall(r"--(\w+) 1", flags), 1))
    assert "at a time" not in caplog.text and "batch_size" not in advice_after_running_out(single)
    gpu = [summary.memory(job)["gpu_gib"] for job in (larger, single)]
    assert gpu[0] - gpu[1] == pytest.approx(float(more), abs=0.1)


def test_drawing_four_at_once_is_predicted_a_little_above_what_it_took(plan, classes):  # noqa: F811
    taken = 22.7 + 0.75  # GiB in torch's allocator on an H100, and the CUDA context
    assert taken <= summary.memory(plan("sdxl", 79, **classes))["gpu_peak_gib"] <= 1.1 * taken


def test_the_graph_that_drew_the_class_images_is_counted_in_the_first_step(plan, classes):  # noqa: F811
    four, one = (summary.memory(plan("sdxl", 79, **classes | LORA, sample_batch_size=size)) for size in (4, 1))
    assert four["gpu_gib"] > one["gpu_gib"] + 3


@pytest.mark.parametrize(("at_once", "keeps"), [(1, True), (4, False)])
def test_a_batch_keeps_a_steps_graph_only_if_class_images_fit_beside_it(plan, classes, at_once, keeps):  # noqa: F811
    job = plan("sdxl", 44, **classes, train_batch_size=3, sample_batch_size=at_once)
    assert job.layout.cuda_graph and has_room_to_keep(job, 44 * GIB) == keeps
