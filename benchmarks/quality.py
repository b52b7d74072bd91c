"""Prune pretrained models by each kind of score: python -m benchmarks.quality [language | vision]

It downloads three models. Exits with 1 if modflow's scores with a loss miss their target.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import torch
from torch.nn import functional as F

import modflow
from benchmarks.pruning import flops

# Each with the groups of its MLP units, and the most by which the perplexity may be multiplied.
LANGUAGE_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("*.mlp.*", 1.3),
    "distilbert/distilgpt2": ("*.mlp.*", 1.8),
}
PHOTOS = "china.jpg", "flower.jpg"
DRAWS = 6  # Two draws of crops can differ by more than the tools do.


def language(name, only, most):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = " ".join(topics[topic] for topic in ("objects", "execmodel", "types"))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    rows = tokens[: 16 * 128].view(16, 1, 128)
    scored, judged = list(rows[:8]), rows[8:, 0]
    traced = modflow.trace(model, (1, 128))

    def loss(model, ids):
        return model(ids, labels=ids).loss

    with_loss = traced.unit_scores(scored, loss)
    torch.manual_seed(0)
    choices = {
        "random": {group: torch.rand(len(units)) for group, units in with_loss.items()},
        "weight norm": None,
        "contribution": traced.unit_scores(scored),
        "with the loss": with_loss,
    }
    with torch.no_grad():
        found = [float(loss(model, judged).exp())]
        for scores in choices.values():
            found.append(float(loss(traced.prune(0.2, scores=scores, only=only), judged).exp()))
    print(f"| {name} | {' | '.join(f'{each:,.1f}' for each in found)} |", flush=True)
    return found[-1] <= most * found[0]


def crops(count):
    """Return random crops of scikit-learn's two photos, as ImageNet models take them."""
    from sklearn.datasets import load_sample_image
    from torchvision.transforms import v2

    normalize = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crop = v2.Compose([v2.RandomResizedCrop(160), v2.RandomHorizontalFlip(), normalize])
    photos = [torch.tensor(load_sample_image(name)).permute(2, 0, 1) / 255 for name in PHOTOS]
    return torch.stack([crop(photos[at % len(photos)]) for at in range(count)])


def on_one_draw(model, seed):
    """Return a row for each budget: the share of multiply-adds left, and each score's result."""
    import torch_pruning

    torch.manual_seed(seed)
    scored, judged = crops(64).split(32)
    with torch.no_grad():
        labels, expected = model(scored).argmax(1), model(judged)
    batches = list(zip(scored.split(1), labels.split(1), strict=True))
    traced = modflow.trace(model, input_data=scored[:1])

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    @torch.no_grad()
    def kept(pruned):
        """Return the mean correlation of a pruned model's logits with the model's."""
        centred = (y - y.mean(1, keepdim=True) for y in (pruned(judged), expected))
        return float(F.cosine_similarity(*centred).mean())

    scores = traced.unit_scores(list(scored.split(4))), traced.unit_scores(batches, loss)
    rows = []
    for ratio in (0.05, 0.1, 0.2, 0.3):
        theirs = copy.deepcopy(model)
        importance = torch_pruning.importance.GroupTaylorImportance()
        pruner = torch_pruning.pruner.BasePruner(
            theirs, scored[:1], importance, pruning_ratio=ratio, ignored_layers=[theirs.fc]
        )
        for batch in batches:
            loss(theirs, batch).backward()
        pruner.step()
        macs = flops(theirs, (scored[:1],), {}) // 2
        found = [kept(theirs), *(kept(traced.prune(max_macs=macs, scores=x)) for x in scores)]
        share = 2 * macs / flops(model, (scored[:1],), {})
        rows.append([share, *found])
    return rows


def vision():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    means = torch.tensor([on_one_draw(model, seed) for seed in range(DRAWS)]).mean(0).tolist()
    for share, *found in means:
        print(f"| {share:.0%} | {' | '.join(f'{each:.3f}' for each in found)} |", flush=True)
    return all(with_loss >= theirs for _, theirs, _, with_loss in means)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=["language", "vision"])
    kind, passed = parser.parse_args().kind, []
    if kind != "vision":
        print("| perplexity | original | random | weight norm | contribution | with the loss |")
        passed += [language(name, *settings) for name, settings in LANGUAGE_MODELS.items()]
    if kind != "language":
        print("| multiply-adds left | Torch-Pruning's Taylor | contribution | with the loss |")
        passed.append(vision())
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
