"""The families that the transformers of verl's environment defines in another way than the newest does."""

import pytest
from media_models import model_of, never_drawn, placeholders, processor_of, reference
from support import assert_matches, random_prompts, tiny_model
from vision_models import picture
from zoo import HYBRIDS, pair

from weight_sync import WeightSync


def test_gemma4_attends_within_an_image_in_the_layers_in_which_the_trainer_does(make_engine):
    model, processor = model_of("gemma4_large"), processor_of("gemma4_large")
    text, images = f"See {placeholders('gemma4_large')['image']}.", [picture(24, 16)]
    batch = make_engine(model, processor).rollout([text], image_data=[images], max_new_tokens=4, **never_drawn(model))
    _, expected = reference(model, processor, text, batch.completion_ids[0], images=images)
    assert batch.logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_granite_loads_without_the_hubs_kernels_and_takes_a_push(make_engine, tmp_path, monkeypatch):
    a, b = pair("granitemoehybrid")
    a.save_pretrained(tmp_path)
    monkeypatch.setattr(f"{type(a).__module__}.lazy_load_kernel", pytest.fail)
    engine = make_engine(tmp_path)
    assert_matches(a, engine.rollout(random_prompts(20), max_new_tokens=4))
    WeightSync(b, engine).push()
    assert_matches(b, engine.rollout(random_prompts(20), max_new_tokens=4))


def test_nemotron_is_refused_with_the_reason(make_engine):
    with pytest.raises(ValueError, match=r"nemotron_h needs a newer transformers .* time step"):
        make_engine(tiny_model("nemotron_h", **HYBRIDS["nemotron_h"]))
