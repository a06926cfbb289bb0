"""CUB-200-2011 in its own layout, with its official split."""

from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import pack_listed, require_training_images
from cpns.pipelines.datasets.label_files import read_pairs
from cpns.pipelines.index import Dataset, name_list


def load_cub200(root: Path) -> Dataset:
    home = next((path for path in (root, root / "CUB_200_2011") if (path / "images.txt").is_file()), None)
    if home is None:
        raise UserError(
            f"{root} does not hold CUB-200: there is no images.txt. Unpack CUB_200_2011.tgz and set "
            "data.root to the folder CUB_200_2011 or to the one above it."
        )
    names = read_pairs(home / "classes.txt", "<class id> <name>")
    class_ids = [str(number) for number in range(1, len(names) + 1)]
    if not names or set(names) != set(class_ids):
        raise UserError(
            f"{home / 'classes.txt'} must number its classes from 1. Restore it from the dataset."
        )
    files = read_pairs(home / "images.txt", "<image id> <file>")
    class_of = _read_column(home / "image_class_labels.txt", "class id", files, set(class_ids))
    split_of = _read_column(home / "train_test_split.txt", "1 for training, else 0", files, {"0", "1"})

    groups: dict[str, dict[str, list[str]]] = {split: {key: [] for key in class_ids} for split in "10"}
    for image_id, file in files.items():
        groups[split_of[image_id]][class_of[image_id]].append(file)
    train, test = (pack_listed(home / "images", groups[split].values()) for split in "10")
    return require_training_images(Dataset([names[key] for key in class_ids], train, test), home)


def _read_column(path: Path, meaning: str, files: dict[str, str], allowed: set[str]) -> dict[str, str]:
    column = read_pairs(path, f"<image id> <{meaning}>")
    if faulty := [image_id for image_id in files if column.get(image_id) not in allowed]:
        raise UserError(
            f"{path} has no valid entry ({meaning}) for image {name_list(faulty)}. "
            "Restore it from the dataset."
        )
    return column
