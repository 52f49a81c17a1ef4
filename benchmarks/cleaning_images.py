"""One command from a pretrained ResNet and a folder of images, with planted label errors and duplicates.

    python -m benchmarks.cleaning_images [--work FOLDER] [--pixels N]

The images are MNIST's digits 0 to 3. The model is downloaded on first use.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor

import gradmill
from benchmarks import valuation_truth as truth
from benchmarks.rankings import report_order, show_rankings
from gradmill.jobs.cli import main as command

CLASSES, IMAGES, QUERIES = ("zero", "one", "two", "three"), 200, 20


def plant(work: Path) -> tuple[set[str], set[tuple[str, str]]]:
    """Writes the folders. Returns the ids with a wrong label, and the pairs of ids that show the same picture."""
    x, y, _, _ = truth.mnist()
    x, y = x[y < len(CLASSES)], y[y < len(CLASSES)]
    labels, flipped = truth.flip(y[:IMAGES], 0.1, len(CLASSES))
    labels = torch.cat([labels, y[IMAGES:]])

    def save(folder: str, row: int, suffix: str = ".png", size: int = 112) -> str:
        name = f"{CLASSES[labels[row]]}/{row}{suffix}"
        (work / folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * x[row].view(28, 28)).byte().numpy()).resize((size, size)).save(
            work / folder / name, quality=90
        )
        return name

    names = [save("photos", row) for row in range(IMAGES)]
    for row in range(IMAGES, IMAGES + QUERIES):
        save("valid", row)
    copies = [("-copy.png", 112), ("-recoded.jpg", 112), ("-resized.png", 90)] * 4
    pairs = {
        (names[row], save("photos" if at < 9 else "valid", row, *copy))
        for at, (row, copy) in enumerate(zip(np.flatnonzero(~flipped), copies))
    }
    return {names[row] for row in np.flatnonzero(flipped)}, pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/cleaning_images"))
    parser.add_argument("--pixels", type=int, default=96, help="the side of the model's input; its own is 224")
    options = parser.parse_args()
    work = options.work
    processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50", size={"shortest_edge": options.pixels})
    processor.save_pretrained(work / "processor")
    flips, pairs = plant(work)
    keys = [f"data.path={work}/photos", f"query.path={work}/valid", f"output.path={work}/valued", "cluster.workers=0"]
    if code := command(["value", "images", *keys, f"model.processor={work}/processor"]):
        raise SystemExit(code)
    scores = gradmill.open_scores(work / "valued")
    values, table = scores.values(), scores.duplicates()
    show_rankings(values, values["sample_id"].isin(flips).to_numpy())
    shown = flips & set(values["sample_id"][report_order(values).nlargest(24).index])
    found = {frozenset(pair) for pair in zip(table["sample_id"], table["other_id"])}
    planted = set(map(frozenset, pairs))
    print(f"The report shows {len(shown)} of {len(flips)} flips.")
    print(f"duplicates/ has {len(found & planted)} of {len(planted)} planted pairs, and {len(found - planted)} others.")
    if len(shown) < 0.8 * len(flips) or planted - found:
        raise SystemExit("That is below the aim: 80% of the flips, and every duplicate.")


if __name__ == "__main__":
    main()
