"""What the names of folders and tables say about their contents."""

import re
from collections import Counter
from collections.abc import Collection

from cpns.configs.errors import UserError
from cpns.pipelines.index import name_list

TRAIN_NAMES = ("train", "training")
# The first of these that has labels is scored.
TEST_NAMES = ("val", "valid", "validation", "test", "testing", "eval", "evaluation", "dev", "holdout")
SPLIT_OF = dict.fromkeys(TEST_NAMES, "test") | dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SPLIT_OF |= dict.fromkeys((*TRAIN_NAMES, "trainval"), "train")

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")
ANNOTATION_FOLDERS = (
    *("annotation", "annotations", "labels", "lists", "masks", "meta", "metadata", "splits", "imagesets"),
    *("segmentations", "thumbnails"),
)
_UNLABELLED = {"unlabeled", "unlabelled", "unknown", "pred", "predict", "prediction", "predictions", "extra"}
_QUALIFIERS = {"public", "private", "new", "final"}  # of a split. On their own they are classes
_FILLERS = {"set", "data", "dataset", "image", "files", "list", "split", "stg", "v", "photos", "pictures"}
_FILLERS |= {*_QUALIFIERS, *IMAGE_FOLDERS, *ANNOTATION_FOLDERS}
_GLUED = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_OF)})(sets?|data|images|labels|list)(?![a-z])")

# Words that, with a number or a letter, name a portion of a dataset: `fold_1`, `site_A`.
FOLDS = "fold|kfold|cv|split|shard|chunk"
PARTS = f"{FOLDS}|part|batch|site|set|subset|images|data"
RECORDINGS = f"{PARTS}|clip|video|session|day|cam|camera|take"


def words(name: str) -> list[str]:
    """Split a name into lower-case words and numbers: `TrainImages2` gives train, images and 2."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", _GLUED.sub(r"\1 \2", spaced))


def split_word(name: str) -> str:
    """Return the word by which a name refers to a split, or "" if it has none or several."""
    found = [word for word in words(name) if word in SPLIT_OF]
    if [SPLIT_OF[word] for word in found] == ["train", "val"]:
        return "trainval"
    return found[0] if len(set(found)) == 1 else ""


def split_of(name: str) -> str:
    """Return "train", "val", "test" or "", for the split that a name refers to."""
    return SPLIT_OF.get(split_word(name), "")


def subject(name: str) -> str:
    """Return what a name says besides a split: "car" for `car_train`, and "" for `Test Set 2`."""
    return " ".join(w for w in words(name) if not (w in SPLIT_OF or w in _FILLERS or w.isdecimal()))


def is_unlabelled(name: str) -> bool:
    return not _UNLABELLED.isdisjoint(words(name))


def are_numbered(names: Collection[str], kinds: str) -> bool:
    """Return whether every name ends in one of the words `kinds` and a number or a letter."""
    pattern = re.compile(rf"(.* )?({kinds}) (\d+|[a-z])|\d+ ({kinds})")
    return bool(names) and all(pattern.fullmatch(" ".join(words(name))) for name in names)


def is_generic(name: str) -> bool:
    """Return whether a name says only that a folder holds images, annotations or a split."""
    nouns = (word for word in words(name) if word.isalpha() and word[1:] and word not in _QUALIFIERS)
    return not subject(name) and any(nouns)


def is_dated_or_from_a_camera(name: str) -> bool:
    """Return whether a name is a day's, or one that a camera gives its folders, such as `100CANON`."""
    return bool(re.fullmatch(r"(19|20)\d\d([-_.]?\d\d){2}(\D.*)?|[1-9]\d\d[A-Z_]{5}", name))


def are_portions(folders: Collection[str]) -> bool:
    """Return whether folders are splits or parts. A `train` beside `bus`, or a `test_tube`, is a class."""
    numbered = [name for name in folders if are_numbered([name], PARTS)]
    others = [name for name in folders if name not in numbered and not is_generic(name)]
    if len(others) < len(folders) and all(map(is_unlabelled, others)):
        return True
    subjects = Counter(subject(name) for name in folders if split_of(name))
    return max(subjects.values(), default=0) > 1 or sum(are_numbered([name], FOLDS) for name in numbered) > 1


def order_classes(names: Collection[str]) -> list[str]:
    """Sort class names. Whole numbers sort by value, so that a published class order means the same here."""
    if all(map(str.isdecimal, names)):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def require_distinct(names: Collection[str], source: object) -> None:
    """Refuse classes such as `Cat` and `cat`. Single letters may differ in case, as in an alphabet."""
    plain = {name: " ".join(name.casefold().split()) for name in names if len(name) > 1}
    spellings = Counter(plain.values())
    if alike := sorted((name for name in plain if spellings[plain[name]] > 1), key=plain.__getitem__):
        raise UserError(
            f"{source} has classes that differ only in letter case or spaces: "
            f"{name_list(list(map(repr, alike)), 6)}. Spell them alike if they are one class, "
            "and give them different names if they are not."
        )
