"""Tests of the Hugging Face loader, against Transformers called on one row at a time."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import openvino as ov
import pandas as pd
import peft
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file
from scipy.special import softmax

from rocflow.errors import InputError
from rocflow.models import runner
from rocflow.models.loaders import huggingface
from rocflow.models.networks import backends

SMALL_CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_CONFIG |= {"intermediate_size": 8, "initializer_range": 0.5}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
RNG = np.random.default_rng(0)
TEXTS = [" ".join(RNG.choice(VOCABULARY[5:], RNG.integers(1, 40))) for _ in range(60)]
SENTIMENTS = np.array(["bad", "good"] * 30)
DOG_POSITIVE = {"dataset": {"positive": "dog"}}
GOOD_POSITIVE = {"dataset": {"positive": "good"}}


def save_text_classifier(
    class_names=("GOOD", "BAD"), architecture="Bert", max_token_count=32, **tokenizer_options
):
    """Save a tiny text classifier in saved/, and return a function from one row to its logits."""
    torch.manual_seed(0)
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 32, **SMALL_CONFIG}
    sizes |= {"pad_token_id": 1 if architecture in ("Roberta", "GPT2") else 0}
    config = getattr(hf, f"{architecture}Config")(**sizes, id2label=dict(enumerate(class_names)))
    model = getattr(hf, f"{architecture}ForSequenceClassification")(config).eval()
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = hf.BertTokenizer(vocabulary, **tokenizer_options)
    for component in (model, tokenizer):
        component.save_pretrained("saved")

    def compute_logits(*texts):
        tokens = tokenizer(*texts, truncation=True, max_length=max_token_count, return_tensors="pt")
        return model(**tokens).logits[0].detach()

    return compute_logits


def save_image_classifier(architecture):
    """Save a tiny image classifier in saved/, and return a function from an image to its logits."""
    torch.manual_seed(0)
    sizes = {"image_size": 16, "patch_size": 8, **SMALL_CONFIG}
    if architecture == "ResNet":
        sizes = {"hidden_sizes": [4], "depths": [1], "embedding_size": 4}
    config = getattr(hf, f"{architecture}Config")(**sizes, id2label={0: "dog", 1: "cat"})
    model = getattr(hf, f"{architecture}ForImageClassification")(config).eval()
    model.save_pretrained("saved")
    settings = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.2] * 3}
    Path("saved/preprocessor_config.json").write_text(json.dumps(settings))
    processor = hf.AutoImageProcessor.from_pretrained("saved")

    def compute_logits(image):
        inputs = processor(image.convert("RGB"), return_tensors="pt")
        return model(**inputs).logits[0].detach()

    return compute_logits


def update_config(**changes):
    file = Path("saved/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("architecture", ["ViT", "ResNet"])
def test_image_file_scores_match(harness, image_files, architecture):
    compute_logits = save_image_classifier(architecture)
    x, pillow_images, y = image_files
    result = harness(x, y, file="saved", threads=2, **DOG_POSITIVE)
    np.testing.assert_allclose(
        result.scores, [compute_logits(image) for image in pillow_images], atol=1e-4
    )
    assert result.runtime_info["engine"] == "openvino"
    layout = harness.to_part(result).layout
    assert (layout.classes, layout.columns, layout.output) == (("cat", "dog"), (1, 0), "logits")


def test_image_array_is_scored_and_16_bit_image_is_rejected(harness, images, image_files):
    compute_logits = save_image_classifier("ViT")
    x = images[0][:10]
    result = harness(x, np.arange(10) % 2, file="saved")
    expected = [compute_logits(Image.fromarray(row[..., 0])) for row in x]
    np.testing.assert_allclose(result.scores, expected, atol=1e-4)
    Image.fromarray(np.full((9, 9), 4000, np.uint16)).save("photos/cat/0.png")
    with pytest.raises(InputError, match="for 8-bit images"):
        harness(image_files[0], image_files[2], file="saved", **DOG_POSITIVE)


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_texts_are_batched_by_length(harness, monkeypatch, engine):
    if engine == "torch":
        monkeypatch.setattr(backends, "find_spec", lambda module: None)
    compute_logits = save_text_classifier()
    progress_counts = []
    x = pd.DataFrame({"id": range(60), "text": ["", *TEXTS[1:]]})
    input_options = {"x": {"file": "x.csv", "column": "text"}}
    context = harness.last_context = harness.build_context(
        x, SENTIMENTS, file="saved", threads=2, **input_options, **GOOD_POSITIVE
    )
    result = runner.predict_rows(
        context,
        harness.build_artifact(context),
        context.split.validation_indices,
        progress_counts.append,
    )
    np.testing.assert_allclose(result.scores, [compute_logits(text) for text in x.text], atol=1e-4)
    assert (result.runtime_info["engine"], result.runtime_info["max_tokens"]) == (engine, 32)
    batch_sizes = np.diff([0, *progress_counts])
    assert batch_sizes[0] == 16 < batch_sizes.max()  # 512 tokens in a batch
    assert harness.to_part(result).layout.columns == (1, 0)


@pytest.mark.parametrize(("architecture", "max_token_count"), [("Roberta", 30), ("GPT2", 32)])
def test_scores_match_when_padding_ids_differ(harness, architecture, max_token_count):
    """RoBERTa also has two usable positions fewer than its `max_position_embeddings`."""
    compute_logits = save_text_classifier(
        architecture=architecture, max_token_count=max_token_count, pad_token="[MASK]"
    )
    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    np.testing.assert_allclose(result.scores, [compute_logits(text) for text in TEXTS], atol=1e-4)


@pytest.mark.parametrize("architecture", ["DistilBert", "DebertaV2", "Electra"])
def test_text_encoders_run_in_openvino(harness, architecture):
    names = ["input_ids", "attention_mask"]
    compute_logits = save_text_classifier(architecture=architecture, model_input_names=names)
    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    np.testing.assert_allclose(result.scores, [compute_logits(text) for text in TEXTS], atol=1e-4)
    assert result.runtime_info["engine"] == "openvino"


def test_last_feed_forward_layers_run_on_the_first_token_only(harness):
    save_text_classifier()
    harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    serialized_graph = harness.last_artifact.state.graph
    weights = ov.Tensor(np.frombuffer(serialized_graph.weights, np.uint8).copy())
    graph = ov.Core().read_model(serialized_graph.topology, weights)
    graph.reshape({parameter: [2, 20] for parameter in graph.inputs})
    matmul_nodes = [node for node in graph.get_ordered_ops() if node.get_type_name() == "MatMul"]
    shapes = [node.get_output_shape(0) for node in matmul_nodes]
    # Query, key and value; then the attention's output layer and the two feed-forward layers.
    assert [shape[1] for shape in shapes if len(shape) == 3] == [20, 20, 20, 1, 1, 1]


def test_branch_on_token_count_falls_back_to_pytorch(harness):
    """Only texts of 20 tokens take the branch, and the conversion's sample has none."""
    compute_logits = save_text_classifier(padding_side="left")
    Path("saved/own.py").write_text(
        "from transformers import BertForSequenceClassification\n"
        "class Own(BertForSequenceClassification):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        if inputs['input_ids'].shape[1] == 20:\n"
        "            output.logits = -output.logits\n"
        "        return output\n"
    )
    update_config(auto_map={"AutoModelForSequenceClassification": "own.Own"})
    texts = ["a b"] * 34 + ["c " * 18] + ["d " * 25] * 25
    harness.expects_fallback = True
    result = harness(np.array(texts), SENTIMENTS, file="saved", trust=True, **GOOD_POSITIVE)
    np.testing.assert_allclose(result.scores[34], -compute_logits(texts[34]), atol=1e-4)


@pytest.mark.parametrize("padding_side", ["right", "left"])
def test_text_pair_scores_match(harness, padding_side):
    compute_logits = save_text_classifier(padding_side=padding_side)
    x = pd.DataFrame({"premise": TEXTS, "claim": TEXTS[::-1]})
    result = harness(x, SENTIMENTS, file="saved", **GOOD_POSITIVE)
    np.testing.assert_allclose(
        result.scores, [compute_logits(*pair) for pair in x.values], atol=1e-4
    )


@pytest.mark.parametrize(
    ("class_names", "y", "expected_columns"),
    [
        (("LABEL_0", "LABEL_1"), SENTIMENTS, (0, 1)),
        (("NEGATIVE", "POSITIVE"), np.arange(60) % 2, (0, 1)),
        (("1", "0"), np.arange(60) % 2, (1, 0)),
        (("NEGATIVE", "POSITIVE"), SENTIMENTS, None),
    ],
)
def test_id2label_determines_column_order(
    harness, without_openvino, class_names, y, expected_columns
):
    save_text_classifier(class_names)
    options = {"file": "saved", "dataset": {"positive": str(y[1])}}
    if expected_columns is None:
        with pytest.raises(InputError, match="has the classes NEGATIVE, POSITIVE"):
            harness(np.array(TEXTS), y, **options)
        options["classes"] = ["bad", "good"]
        expected_columns = (0, 1)
    assert (
        harness.to_part(harness(np.array(TEXTS), y, **options)).layout.columns == expected_columns
    )


def test_duplicate_class_names_get_an_index(harness, without_openvino):
    save_text_classifier(("crane", "good", "crane", "bad"))
    layout = harness.to_part(
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    ).layout
    assert layout.classes == ("crane (0)", "good", "crane (2)", "bad")


def test_trainer_outputs_are_not_dependencies(harness):
    save_text_classifier()
    digests = harness.build_context(
        np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE
    ).file_digests
    Path("saved/checkpoint-5").mkdir()
    for file in ("checkpoint-5/config.json", "optimizer.pt", "trainer_state.json", "README.md"):
        Path("saved", file).write_text("{}")
    assert (
        harness.build_context(
            np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE
        ).file_digests
        == digests
    )
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {file.name for file in digests}


def test_custom_code_requires_trust(harness):
    compute_logits = save_text_classifier()
    source = (
        "from transformers import BertForSequenceClassification as Bert\n"
        "open('ran', 'w').close()\n"
        "class Own(Bert):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits * {}\n"
        "        return output\n"
    )
    update_config(auto_map={"AutoModelForSequenceClassification": "own.Own"})
    Path("saved/own.py").write_text(source.format(2))
    with pytest.raises(InputError, match=r"(?s)auto_map.*trust: true"):
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    assert not Path("ran").exists()
    for factor in (2, 3):
        Path("saved/own.py").write_text(source.format(factor))
        result = harness(np.array(TEXTS), SENTIMENTS, file="saved", trust=True, **GOOD_POSITIVE)
        np.testing.assert_allclose(
            result.scores, [factor * compute_logits(text) for text in TEXTS], atol=1e-4
        )


def remove_classifier_head():
    hf.BertModel.from_pretrained("saved").save_pretrained("saved")
    update_config(architectures=["BertForSequenceClassification"])


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (remove_classifier_head, r"lacks the weights classifier\.bias"),
        (
            lambda: update_config(architectures=["BertForMaskedLM"]),
            "class BertForMaskedLM, not an image or",
        ),
        (lambda: [file.unlink() for file in Path("saved").glob("tokenizer*")], "no tokenizer"),
        (lambda: Path("saved/model.safetensors").unlink(), "contains no weights"),
        (lambda: Path("saved/model.safetensors").write_text("cut"), "cannot be loaded"),
        (lambda: Path("saved/config.json").unlink(), r"a directory with no config\.json"),
    ],
)
def test_invalid_directory_is_rejected(harness, corrupt_directory, message):
    save_text_classifier()
    corrupt_directory()
    with pytest.raises(InputError, match=message):
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)


def test_numeric_input_and_preprocess_are_rejected(harness):
    save_text_classifier()
    with pytest.raises(InputError, match="`x` is not a column of text"):
        harness(np.zeros((60, 2)), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    with pytest.raises(InputError, match="includes its tokenizer"):
        harness(
            np.array(TEXTS), SENTIMENTS, file="saved", preprocess={"divide": 2}, **GOOD_POSITIVE
        )


def run_pipeline(pipeline_task, inputs, class_names):
    """Return the Transformers pipeline's probabilities of `class_names` for `inputs`."""
    predictions = hf.pipeline(pipeline_task, "saved", device="cpu")(inputs, top_k=len(class_names))
    scores = [{entry["label"]: entry["score"] for entry in row} for row in predictions]
    return np.array([[row[name] for name in class_names] for row in scores])


def test_exif_orientation_is_applied_as_in_the_pipeline(harness, image_files, without_openvino):
    save_image_classifier("ViT")
    paths = sorted(Path("photos").glob("*/*.png"), key=lambda path: int(path.stem))
    for index, (path, image) in enumerate(zip(paths, image_files[1], strict=True)):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = index % 8 + 1
        image.save(path, exif=exif)
    result = harness(image_files[0], image_files[2], file="saved", **DOG_POSITIVE)
    expected = run_pipeline("image-classification", list(map(str, paths)), ["dog", "cat"])
    np.testing.assert_allclose(softmax(result.scores, axis=1), expected, atol=1e-5)
    assert not result.findings


@pytest.mark.parametrize("is_multilabel_data", [False, True])
def test_problem_type_selects_the_activation(harness, is_multilabel_data):
    save_text_classifier()
    texts = [text[:20] for text in TEXTS]
    y = SENTIMENTS
    dataset = GOOD_POSITIVE["dataset"]
    update_config(problem_type="multi_label_classification")
    if is_multilabel_data:
        y = np.column_stack([SENTIMENTS == "good", SENTIMENTS == "bad"])
        dataset = {"multilabel": True, "classes": ["good", "bad"]}
        update_config(problem_type="single_label_classification")
    result = harness(np.array(texts), y, file="saved", dataset=dataset)
    part = harness.to_part(result)
    assert part.layout.output == "probabilities"
    expected = run_pipeline("text-classification", texts, ["GOOD", "BAD"])
    np.testing.assert_allclose(part.scores, expected, atol=1e-4)
    harness.last_context = harness.build_context(
        np.array(texts), y, file="saved", dataset=dataset, output="logits"
    )
    with pytest.raises(InputError, match="outputs probabilities"):
        harness.to_part(result)


SUBCLASS_SOURCE = """
import torch
import transformers

class {name}(transformers.BertForSequenceClassification):
    def __init__(self, config, sign=1):
        super().__init__(config)
        self.sign = sign
        self.extra = torch.nn.{extra_layer}(2, 2)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        return (self.sign * self.extra(super().forward(input_ids, attention_mask).logits),)
"""


@pytest.mark.parametrize(
    ("class_name", "extra_layer", "message"),
    [
        ("OwnForSequenceClassification", "Identity", "saved by the class OwnForSequence"),
        ("BertForSequenceClassification", "Linear", r"the weights extra\.bias, extra\.weight"),
        ("Classifier", "Linear", "class Classifier, not an image or"),
    ],
)
def test_subclass_requires_network(harness, class_name, extra_layer, message):
    save_text_classifier()
    source = SUBCLASS_SOURCE.format(name=class_name, extra_layer=extra_layer)
    Path("nets.py").write_text(source)
    namespace = {"__name__": hf.BertModel.__module__}  # Transformers reads the module's source
    exec(source, namespace)
    model = namespace[class_name](hf.AutoConfig.from_pretrained("saved"), sign=-1).eval()
    model.save_pretrained("saved")
    with pytest.raises(InputError, match=rf"(?s){message}.*models\.m\.network"):
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)

    options = {"network": f"nets.py:{class_name}", "params": {"sign": -1}}
    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", **options, **GOOD_POSITIVE)

    tokenizer = hf.AutoTokenizer.from_pretrained("saved")
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=32, return_tensors="pt")
    (expected,) = model(tokens["input_ids"], tokens["attention_mask"])
    np.testing.assert_allclose(result.scores, expected.detach(), atol=1e-4)
    assert Path("nets.py") in harness.last_context.file_digests


def add_weights(*names):
    weights = load_file("saved/model.safetensors")
    save_file(weights | {name: torch.ones(2) for name in names}, "saved/new.safetensors")
    Path("saved/new.safetensors").replace("saved/model.safetensors")


def test_stock_class_may_be_named_as_network(harness, without_openvino):
    compute_logits = save_text_classifier()
    add_weights("auxiliary_head.weight")
    update_config(architectures=["WeightedForSequenceClassification"])
    network = "transformers.BertForSequenceClassification"
    with pytest.raises(InputError, match=f"network: {network}"):
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", network=network, **GOOD_POSITIVE)
    np.testing.assert_allclose(result.scores, [compute_logits(text) for text in TEXTS], atol=1e-4)


def test_obsolete_pooler_and_loss_weights_are_ignored(harness, without_openvino):
    compute_logits = save_text_classifier(architecture="Roberta", max_token_count=30)
    add_weights("roberta.pooler.dense.bias", "loss_fct.weight")
    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    np.testing.assert_allclose(result.scores, [compute_logits(text) for text in TEXTS], atol=1e-4)


@pytest.mark.parametrize("base_has_head", [True, False])
def test_peft_adapter_is_applied(harness, base_has_head):
    save_text_classifier()
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    base = hf.AutoModelForSequenceClassification.from_pretrained("saved")
    model = peft.get_peft_model(base, config).eval()
    torch.nn.init.normal_(base.classifier.modules_to_save["default"].weight)
    if not base_has_head:
        shutil.copytree("saved", "base")
        hf.BertModel.from_pretrained("base").save_pretrained("base")
        Path("base/model.safetensors").replace("saved/model.safetensors")
    model.save_pretrained("saved", save_embedding_layers=False)

    result = harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)

    tokenizer = hf.AutoTokenizer.from_pretrained("saved")
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=32, return_tensors="pt")
    np.testing.assert_allclose(result.scores, model(**tokens).logits.detach(), atol=1e-4)
    assert "peft" in result.library_versions


def test_peft_adapter_requires_peft_and_its_base_model(harness, monkeypatch):
    save_text_classifier()
    Path("saved/adapter_config.json").write_text("{}")
    Path("saved/adapter_model.safetensors").write_text("weights")
    monkeypatch.setattr(huggingface, "find_spec", lambda module: None)
    with pytest.raises(InputError, match="pip install peft"):
        harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
    monkeypatch.setattr(huggingface, "find_spec", lambda module: True)
    for file in ("model.safetensors", "config.json"):
        Path("saved", file).unlink()
        with pytest.raises(InputError, match=r"PEFT adapter, but not .*its base model"):
            harness(np.array(TEXTS), SENTIMENTS, file="saved", **GOOD_POSITIVE)
