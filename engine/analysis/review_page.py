"""Writes `cpns review`'s page: one HTML file, with small copies of the doubtful photos inside it."""

from base64 import b64encode
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from cpns.configs.errors import UserError
from cpns.engine.closed_form.listing import file_digest
from cpns.engine.runs.review import Review
from cpns.engine.storage.run_folder import atomic_write
from cpns.pipelines.decode import UnreadableImages, open_picture, pillow_limits, rgb_picture
from cpns.pipelines.reading import decoding, thread_map

_PHOTOS_SHOWN, _PAIRS_SHOWN, _SIDE = 300, 20, 320
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Labels to review</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin: 2rem 0 .3rem; }
th, td { padding: .15rem 1.5rem .15rem 0; text-align: left; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(13rem, 1fr)); gap: 1rem; }
.cards.wide { grid-template-columns: repeat(auto-fill, minmax(min(100%, 27rem), 1fr)); }
article { display: flex; flex-wrap: wrap; gap: .6rem; padding: .6rem; }
article { border: 1px solid #8885; border-radius: 6px; }
figure { flex: 1 1 10rem; margin: 0; }
img, .absent { display: block; width: 100%; height: 10rem; object-fit: contain; background: #8882; }
.absent { display: grid; place-content: center; text-align: center; }
small { display: block; opacity: .75; }
</style>
"""


def require_page_name(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out names the page to write, such as review.html, and {out} is none.")


def write_page(review: Review, out: Path) -> None:
    shown = review.photos[:_PHOTOS_SHOWN]
    with pillow_limits():
        cards = list(zip(shown, thread_map(lambda photo: _card(photo, review), shown), strict=True))
    rest = f" This page shows the first {len(shown)}." if len(shown) < len(review.photos) else ""
    parts = [
        _HEAD,
        "<h1>Labels to review</h1>",
        f"<p>{len(review.photos):,} of the {review.learnt:,} photos are doubtful.{rest} Each was judged by "
        "the model that had seen neither it nor its near copies. Move the wrong ones to their right folder, "
        "and run <code>cpns sync</code>.</p>",
        _section("Confused classes", _table(review.confused[:_PAIRS_SHOWN])),
        _section("Copies with two labels", _grid([card for photo, card in cards if photo["copies"]], "wide")),
        _section(
            "Doubtful labels, the most doubtful first",
            _grid([card for photo, card in cards if not photo["copies"]]),
        ),
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        file.write("\n".join(parts).encode(errors="backslashreplace"))


def _section(title: str, content: str) -> str:
    return f"<h2>{title}</h2>\n{content or '<p>None were found.</p>'}"


def _grid(cards: list[str], kind: str = "") -> str:
    return f'<div class="cards {kind}">{"".join(cards)}</div>' if cards else ""


def _table(pairs: list[dict[str, Any]]) -> str:
    rows = "".join(
        f"<tr><td>{escape(pair['label'])}<td>{escape(pair['taken_for'])}"
        f"<td>{pair['photos']:,} of {pair['of']:,}"
        for pair in pairs
    )
    return f"<table><tr><th>Label<th>Taken for<th>Photos{rows}</table>" if rows else ""


def _card(photo: dict[str, Any], review: Review) -> str:
    opinion = (
        f"<br>Suggested: <b><bdi>{escape(photo['suggested'])}</bdi></b> ({100 * photo['probability']:.0f} %)"
    )
    figures = [_figure(photo, review, opinion), *(_figure(copy, review) for copy in photo["copies"])]
    return f"<article>{''.join(figures)}</article>\n"


def _figure(photo: dict[str, Any], review: Review, opinion: str = "") -> str:
    path = photo["path"]
    caption = f"Label: <b><bdi>{escape(photo['label'])}</bdi></b>{opinion}<small>{escape(path or '')}</small>"
    return f"<figure>{_picture(path, review)}<figcaption>{caption}</figcaption></figure>"


def _picture(path: str | None, review: Review) -> str:
    """Return a small copy of the photo, but never of another one that has taken its name."""
    if not path:
        return '<div class="absent">The run has no name for this photo.</div>'
    try:
        if file_digest(path) != review.digests[path]:
            return '<div class="absent">The file has changed since it was learnt.</div>'
        with open_picture(path) as picture, decoding:
            picture.draft(None, (_SIDE, _SIDE))
            small = rgb_picture(picture, review.conversion)
            small.thumbnail((_SIDE, _SIDE))
            small.save(content := BytesIO(), "JPEG", quality=80)
    except UnreadableImages:
        return '<div class="absent">Not found. Name its folder with --data.</div>'
    return f'<img alt="" src="data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}">'
