"""A card's YAML header, and the offline check of what the Hub would reject."""

import re

import pycountry

from ..preprocessing.sources import HUB_ID
from ..runtime.errors import UsageError

# The identifiers in the Hub's documentation.
LICENSES = """
afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0 bigscience-openrail-m bsd
bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0
cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m
deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0 eupl-1.1 gemma gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1
lgpl-3.0 lgpl-lr llama2 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0 other pddl
postgresql unknown unlicense wtfpl zlib apple-amlr apple-ascl eupl-1.2 fair-noncommercial-research-license
grok2-community h-research intel-research llama3 llama3.1 llama3.2 llama3.3 llama4 open-mdw openmdw-1.0 openmdw-1.1
""".split()  # noqa: SIM905


def check_license(license: object) -> None:
    if license not in LICENSES:
        raise UsageError(
            f"The Hub knows no license {license!r}. Use an identifier such as apache-2.0, mit, cc-by-4.0 or other."
        )


def check_language(code: object) -> None:
    text = str(code)
    language = pycountry.languages.get(alpha_2=text) or pycountry.languages.get(alpha_3=text)
    if code not in ("code", "multilingual") and not (language and re.fullmatch("[a-z]{2,3}", text)):
        suggestion = (
            language or pycountry.languages.get(name=text) or pycountry.languages.get(name=f"{text} (macrolanguage)")
        )
        example = getattr(suggestion, "alpha_2", None) or getattr(suggestion, "alpha_3", "en")
        raise UsageError(f"The Hub wants a language as an ISO 639 code, such as {example}, not {code!r}")


def validate_metadata(license: str | None, language: str | list[str] | None) -> dict[str, object]:
    """Validate and normalize the license and language that the user gave."""
    info: dict[str, object] = {}
    if license:
        check_license(license.lower())
        info["license"] = license.lower()
    if language:
        codes = [code.strip() for code in language.split(",")] if isinstance(language, str) else list(language)
        info["language"] = codes
        for code in codes:
            check_language(code)
    return info


def to_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def contains_null(value: object) -> bool:
    entries = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or value != value or any(map(contains_null, entries))


def check_metadata(metadata: dict[str, object]) -> None:
    def get_list(key: str) -> list[object]:
        return to_list(metadata.get(key, []))

    for key, value in metadata.items():
        if contains_null(value):
            raise UsageError(f"The card's {key} holds an empty value, which the Hub rejects")
    for license in get_list("license"):
        check_license(license)
    for code in get_list("language"):
        check_language(code)
    for key in ("datasets", "base_model"):
        for name in get_list(key):
            # The oldest datasets and models, such as `wikitext`, have no owner.
            if not HUB_ID.fullmatch(str(name)) and not re.fullmatch(r"\w[\w.-]*", str(name)):
                raise UsageError(f"The card's {key} must be Hub ids, such as owner/name, not {name!r}")
