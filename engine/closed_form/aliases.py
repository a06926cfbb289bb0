"""Remembers what `cpns edit` did to a run's classes, so that their old folders do not undo it.

An alias maps a folder's name to the class that it now belongs to, or to None if the class was removed.
"""

import logging
from collections.abc import Mapping, Sequence

from cpns.pipelines.index import name_list

log = logging.getLogger("cpns")
Aliases = dict[str, str | None]


def after_edit(aliases: Aliases, changes: Mapping[str, str | None]) -> Aliases:
    """Return the aliases after an edit that gives some classes another name, or None."""
    followed = {folder: name and changes.get(name, name) for folder, name in aliases.items()}
    return {folder: name for folder, name in {**changes, **followed}.items() if folder != name}


def classes_of_folders(folders: Sequence[str], aliases: Aliases) -> list[str | None]:
    """Return the class that each folder is learnt as, and log those that are not its own."""
    if renamed := [f"{folder} as {aliases[folder]}" for folder in folders if aliases.get(folder)]:
        log.info("Learning these folders as `cpns edit` named them: %s.", name_list(renamed, 10))
    if removed := [folder for folder in folders if aliases.get(folder, folder) is None]:
        log.info(
            "Leaving out %s, which `cpns edit` removed. `cpns add` brings a class back.",
            name_list(removed, 10),
        )
    return [aliases.get(folder, folder) for folder in folders]


def classes_to_add(folders: Sequence[str], aliases: Aliases) -> tuple[list[str], Aliases]:
    """Return each folder's class in `cpns add`, and the aliases that remain. A removed class comes back."""
    aliases = {folder: name for folder, name in aliases.items() if name or folder not in folders}
    return list(filter(None, classes_of_folders(folders, aliases))), aliases
