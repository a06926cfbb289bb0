"""How a method, a plug-in or a dataset is presented in `cpns list` and in reports."""

from typing import NamedTuple


class About(NamedTuple):
    title: str = ""  # its name as papers spell it
    summary: str = ""  # in a few words
    paper: str = ""
