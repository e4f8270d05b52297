"""A three-way merge of cards, which preserves a user's edits when metrics change.

`base` is the card as last generated, `edited` is the user's file, and `new` is the card as it would be generated now.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any, Literal

import yaml

from ..runtime.errors import UsageError, truncate_message

HEADER = re.compile(r"(?s)\A\s*---[ \t]*\n(.*?)\n?^---[ \t]*(?:\n|\Z)", re.MULTILINE)
# A whole code block, or else a line.
UNIT = re.compile(r"(?m)^(`{3,}|~{3,})[^\n`]*\n(?:.*\n)*?\1[ \t]*$|^.*$")
MergeSide = Literal["mine", "new"]
# By heading; what comes before the first is under "".
Sections = dict[str, list[str]]


@dataclass
class ParsedCard:
    header: dict[str, Any]
    sections: Sections
    # The header as it was written, with its comments.
    header_text: str | None = None
    # Only in a base: by heading, the indices of units that the generator has dropped for now and the user has kept.
    withdrawn: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str, origin: object = "The card") -> "ParsedCard":
        match = HEADER.match(text)
        try:
            header = dict(yaml.safe_load(match[1]) or {}) if match else {}
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UsageError(f"The header of {origin} is not valid YAML: {truncate_message(error)}") from error
        sections: Sections = {"": []}
        heading = ""
        for unit in UNIT.finditer(text[match.end() if match else 0 :].rstrip("\n") + "\n"):
            if unit[0].startswith("## "):
                heading = unit[0].strip()
                while heading in sections:
                    heading += " "
            sections.setdefault(heading, []).append(unit[0])
        return cls(header, sections, match[1] if match else None)

    def __str__(self) -> str:
        header = rewrite_header(self.header_text, self.header)
        body = "\n".join(unit for units in self.sections.values() for unit in units).rstrip("\n")
        return f"---\n{header}\n---\n{body}\n" if self.header else f"{body}\n"


def get_entry_key(entry: dict[str, Any]) -> object:
    """Return the key that identifies an entry of a list in `model-index`."""
    dataset = entry.get("dataset")
    return str((dataset if isinstance(dataset, dict) else entry).get("type"))


def rewrite_header(text: str | None, header: dict[str, Any]) -> str:
    """Return `header` as YAML, preserving the user's lines and comments where their values are unchanged."""
    pieces = []
    written_keys = set()
    for piece in re.split(r"(?m)^(?=[\w\"'#])", text or ""):
        try:
            parsed = dict(yaml.safe_load(piece) or {})
        except (yaml.YAMLError, ValueError, TypeError):
            return rewrite_header(None, header)
        current = {key: header[key] for key in parsed if key in header}
        pieces.append(piece.rstrip("\n") if current == parsed else to_yaml(current))
        written_keys.update(parsed)
    pieces.append(to_yaml({key: value for key, value in header.items() if key not in written_keys}))
    return "\n".join(filter(None, pieces))


def to_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, allow_unicode=True, sort_keys=False).strip() if content else ""


def is_table_row(unit: str) -> bool:
    return unit.startswith("|")


def is_code_block(unit: str) -> bool:
    return unit.startswith(("```", "~~~"))


def get_row_label(unit: str) -> str:
    """Return a table row's first cell, which identifies the row whatever its values and spacing."""
    return "|" + unit.split("|")[1].strip(" -:") if is_table_row(unit) else unit.strip()


def is_same_unit(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.split() == second.split()


def is_rewrite(old: str, new: str) -> bool:
    if is_code_block(old) or is_code_block(new):
        return is_code_block(old) and is_code_block(new)
    return bool(old.strip()) and SequenceMatcher(None, old, new).ratio() > 0.5


def diff_units(base: list[str], other: list[str]) -> tuple[list[str | None], dict[int, list[str]]]:
    """Return each unit of `base` as it is in `other` (None if deleted), and the units inserted before each index."""
    outcomes: list[str | None] = [None] * len(base)
    inserted: dict[int, list[str]] = defaultdict(list)
    matcher = SequenceMatcher(
        lambda unit: not unit, [*map(get_row_label, base)], [*map(get_row_label, other)], autojunk=False
    )
    for kind, start, end, other_start, other_end in matcher.get_opcodes():
        if kind == "equal":
            outcomes[start:end] = other[other_start:other_end]
            continue
        for unit in other[other_start:other_end]:
            is_blank = not unit.strip() and start < end and not base[start].strip()
            index = start if is_blank else next((at for at in range(start, end) if is_rewrite(base[at], unit)), None)
            if index is None:
                inserted[start].append(unit)
            else:
                outcomes[index] = unit
                start = index + 1
    return outcomes, inserted


@dataclass
class ThreeWayMerger:
    # The side that wins a conflict. With None, the user's text stays and the conflict is recorded.
    prefer: MergeSide | None = None
    # The user's text, and what the generator now has in its place.
    conflicts: list[tuple[object, object]] = field(default_factory=list)
    # Changed units that their section no longer has, with what stands for each now. The user may have moved them.
    replaced: dict[str, list[str]] = field(default_factory=dict)

    def resolve_conflict(self, edited: Any, new: Any) -> Any:
        if self.prefer is None:
            self.conflicts.append((edited, new))
        return new if self.prefer == "new" else edited

    def values(self, base: Any, edited: Any, new: Any) -> Any:
        """Merge one header value. None is an absent key."""
        if edited == base:
            return new
        if new in (base, edited) or edited is None:
            return edited
        if all(isinstance(side, dict) for side in (base or {}, edited, new)):
            merged = {
                key: self.values((base or {}).get(key), edited.get(key), new.get(key)) for key in {**edited, **new}
            }
            return {key: value for key, value in merged.items() if value is not None}
        if all(isinstance(side, list) for side in (base or [], edited, new)):
            if all(isinstance(entry, dict) for entry in [*edited, *new]):
                keyed = [{get_entry_key(entry): entry for entry in side or []} for side in (base, edited, new)]
                if len(keyed[1]) == len(edited) and len(keyed[2]) == len(new):
                    return list(self.values(*keyed).values())
            retained = [entry for entry in edited if entry in new or entry not in (base or [])]
            return retained + [entry for entry in new if entry not in edited and entry not in (base or [])]
        return edited if base is None else self.resolve_conflict(edited, new)

    def unit(self, old: str, edited: str | None, new: str | None) -> str | None:
        if is_same_unit(edited, old):
            return edited if is_same_unit(new, old) else new
        return (
            edited
            if edited is None or is_same_unit(new, old) or is_same_unit(new, edited)
            else self.resolve_conflict(edited, new)
        )

    def section(
        self, base: list[str], withdrawn: list[int], edited: list[str], new: list[str]
    ) -> tuple[list[str], list[str], list[int]]:
        """Merge one section. Return it, its next base, and the indices of its withdrawn units."""
        edited_outcomes, edited_inserts = diff_units(base, edited)
        new_outcomes, new_inserts = diff_units(base, new)
        for index in withdrawn:
            edited_outcomes[index] = edited_outcomes[index] or base[index]
        merged: list[str] = []
        next_base: list[str] = []
        next_withdrawn: list[int] = []
        for index in range(len(base) + 1):
            added = new_inserts[index]
            next_base += added
            # New rows and samples next to ones that the user deleted are deleted too.
            before = next((at for at in reversed(range(index)) if base[at].strip()), None)
            if before is not None and edited_outcomes[before] is None and not (merged and is_table_row(merged[-1])):
                added = [unit for unit in added if not is_table_row(unit) and not is_code_block(unit)]
            merged += added + [unit for unit in edited_inserts[index] if not unit.strip() or unit not in added]
            if index == len(base):
                break
            old = base[index]
            edited_unit = edited_outcomes[index]
            new_unit = new_outcomes[index]
            if edited_unit is None and new and old.strip():
                rows = [unit for unit in new_inserts[index + 1] if is_table_row(unit) and is_table_row(old)]
                if new_unit != old or rows:
                    self.replaced[old] = rows if new_unit is None else [new_unit, *rows]
            if (selected := self.unit(old, edited_unit, new_unit)) is not None:
                merged.append(selected)
            # The base remembers what the user deleted, even while a stopped run's card lacks the whole section.
            if edited_unit is not None and not new:
                next_withdrawn.append(len(next_base))
            if new_unit is not None or edited_unit is None or not new:
                next_base.append(old if new_unit is None else new_unit)
        return merged, next_base, next_withdrawn

    def cards(self, base: ParsedCard, edited: ParsedCard, new: ParsedCard) -> tuple[ParsedCard, ParsedCard]:
        """Return the merged card, and the base for the next merge."""
        header = self.values(base.header, edited.header, new.header)
        merged = ParsedCard(header, {}, edited.header_text)
        deleted_keys = {key: value for key, value in base.header.items() if key not in edited.header}
        next_base = ParsedCard(deleted_keys | new.header, {})
        edited_sections = restore_base_headings(base.sections, edited.sections)
        for heading in merge_orders(list(edited_sections), list(new.sections), list(base.sections)):
            old, edited_units, new_units = (
                sections.get(heading, []) for sections in (base.sections, edited_sections, new.sections)
            )
            withdrawn = base.withdrawn.get(heading, []) if old else []
            units, next_base.sections[heading], next_base.withdrawn[heading] = self.section(
                old, withdrawn, edited_units, new_units
            )
            is_deleted = old and not edited_units and not withdrawn
            if not is_deleted and any(map(str.strip, units)):
                # What the user added to a section that is withdrawn keeps its heading.
                merged.sections[heading] = (
                    units if new_units or units[0] == edited_units[0] else [edited_units[0], *units]
                )
        for heading, units in merged.sections.items():
            merged.sections[heading] = [
                replacement for unit in units for replacement in self.replaced.get(unit, [unit])
            ]
        return merged, next_base


def restore_base_headings(base: Sections, edited: Sections) -> Sections:
    """Return the user's sections, with one that they renamed under the heading that it was generated with."""
    missing = [heading for heading in base if heading not in edited]
    result: Sections = {}
    for heading, units in edited.items():
        if heading not in base:
            written = {get_row_label(unit) for unit in units if unit.strip()}
            for candidate in missing:
                generated = {get_row_label(unit) for unit in base[candidate] if unit.strip()}
                if 2 * len(generated & written) > len(generated):
                    heading = missing.pop(missing.index(candidate))
                    break
        result[heading] = units
    return result


def merge_orders(edited: list[str], *others: list[str]) -> list[str]:
    """Return the user's order of headings, with each other one after the heading that it follows in its own card."""
    order = list(edited)  # Each list starts with "".
    for headings in others:
        for previous, heading in zip(headings, headings[1:], strict=False):
            if heading not in order:
                order.insert(order.index(previous) + 1, heading)
    return order
