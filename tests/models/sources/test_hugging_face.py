from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from toys import picture

import robustvit
from robustvit.models.importers.image_processor import measured_preprocessing

PROCESSORS = {
    "squash": lambda: transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6]
    ),
    "crop": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8),
}


def tiny(kind=None):
    torch.manual_seed(0)
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, id2label={0: "dog", 1: "cat"}, **shape
    )
    return (kind or transformers.ViTForImageClassification)(config).eval()


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_saved_folder_brings_its_preprocessing_and_its_class_names(processor):
    network, processor = tiny(), PROCESSORS[processor]()
    for part in (network, processor):
        part.save_pretrained("saved")
    path = picture(Path("d/cat/0.png"), size=(80, 60))
    picture(Path("d/dog/0.png"), 1)
    theirs = processor(Image.open(path), return_tensors="pt")["pixel_values"]
    reloaded = transformers.AutoModelForImageClassification.from_pretrained("saved")
    for given in ("saved", "hf:saved", "saved/model.safetensors", reloaded):
        model, (x, y) = robustvit.load(given), robustvit.load_images("d", given)
        assert y.tolist() == [1, 0] and (model.normalize(x[:1]) - theirs).abs().mean() < 0.01
        torch.testing.assert_close(model(x), network(model.normalize(x)).logits)


@pytest.mark.parametrize(
    ("kept", "resized"), [(224, 256), (224, 248), (256, 288), (384, 438), (96, 96)]
)
def test_the_measured_crop_is_exact(kept, resized):
    shape = {"size": {"shortest_edge": resized}, "crop_size": {"height": kept, "width": kept}}
    found = measured_preprocessing(transformers.BitImageProcessor(**shape), "")
    assert found.size == (kept, kept) and int(kept / found.crop_pct) == resized


def test_the_real_model_predicts_as_in_its_own_library(hub_resnet, shared_data):
    (path,) = sorted((shared_data / "imagenet-folders").glob("*/*"))[:1]
    processor = transformers.AutoImageProcessor.from_pretrained(hub_resnet)
    model = robustvit.load(f"hf:{hub_resnet}")
    theirs = model.network(**processor(Image.open(path).convert("RGB"), return_tensors="pt")).logits
    ours = model(robustvit.load_images(path, model)[0])
    assert (ours - theirs).abs().max() < 0.02 and model.classes[ours.argmax()] == path.parent.name


def test_what_is_no_classifier_gets_one_line():
    tiny(transformers.ViTModel).save_pretrained("backbone")
    with pytest.raises(
        robustvit.RobustvitError, match=r"no trained classifier: it lacks classifier\."
    ):
        robustvit.load("backbone")
    Path("backbone/model.safetensors").write_text("cut")
    with pytest.raises(robustvit.RobustvitError, match="cannot load backbone"):
        robustvit.load("backbone")
