"""CUB-200-2011 in its own layout, with its official split."""

from pathlib import Path

from cpns.configs.errors import UserError
from cpns.pipelines.datasets.folders import index_listed, without_missing
from cpns.pipelines.datasets.label_files import read_mapping
from cpns.pipelines.index import Dataset, name_list


def load_cub200(root: Path) -> Dataset:
    base = next((path for path in (root, root / "CUB_200_2011") if (path / "images.txt").is_file()), None)
    if base is None:
        raise UserError(
            f"{root} does not hold CUB-200: there is no images.txt. Unpack CUB_200_2011.tgz and set "
            "data.root to the folder CUB_200_2011 or to the one above it."
        )
    names = read_mapping(base / "classes.txt", "<class id> <name>")
    class_ids = [str(number) for number in range(1, len(names) + 1)]
    if not names or set(names) != set(class_ids):
        raise UserError(
            f"{base / 'classes.txt'} must number its classes from 1. Restore it from the dataset."
        )
    files = read_mapping(base / "images.txt", "<image id> <file>")
    class_of = _read_column(base / "image_class_labels.txt", "class id", files, set(class_ids))
    split_of = _read_column(base / "train_test_split.txt", "1 for training, else 0", files, {"0", "1"})
    pairs = {s: [(file, class_of[key]) for key, file in files.items() if split_of[key] == s] for s in "10"}
    train, test = (index_listed(base / "images", class_ids, pairs[split]) for split in "10")
    return without_missing(Dataset([names[key] for key in class_ids], train, test), base)


def _read_column(path: Path, meaning: str, files: dict[str, str], allowed: set[str]) -> dict[str, str]:
    column = read_mapping(path, f"<image id> <{meaning}>")
    if faulty := [image_id for image_id in files if column.get(image_id) not in allowed]:
        raise UserError(
            f"{path} has no valid entry ({meaning}) for image {name_list(faulty)}. "
            "Restore it from the dataset."
        )
    return column
