"""Numbers as words, by the Unicode CLDR's rules. This is the only module that imports unicode_rbnf."""

import functools
import re
from decimal import Decimal

from unicode_rbnf import FormatPurpose, RbnfEngine
from unicode_rbnf.engine import RbnfError

MAX_DIGITS = 12

_DECIMAL_POINT = {
    *("ak", "am", "ar", "ccp", "chr", "cy", "ee", "en", "fa", "fil", "ga", "he", "hi", "ja", "ko", "ms"),
    *("mt", "my", "ne", "qu", "sw", "ta", "th", "yue", "zh", "zu"),
}  # the other languages write a comma
_YEARS_IN_HUNDREDS = {"da", "de", "en", "nl", "sv"}
_PLAIN, _MASCULINE, _FEMININE = (f"spellout-ordinal{gender}" for gender in ("", "-masculine", "-feminine"))
_ORDINALS = {
    "en": dict.fromkeys(["st", "nd", "rd", "th"], _PLAIN),
    "nl": dict.fromkeys(["e", "de", "ste"], _PLAIN),
    "fr": dict.fromkeys(["er", "e", "ème"], _MASCULINE) | dict.fromkeys(["re", "ère"], _FEMININE),
    **{language: {"º": _MASCULINE, "ª": _FEMININE} for language in ("es", "it", "pt")},
}


class NumberSpeller:
    def __init__(self, language: str) -> None:
        """`language` is one that `rules_for` gave."""
        self._engine, self._language = RbnfEngine.for_language(language), language.partition("_")[0]
        self.spell = functools.lru_cache(1 << 16)(self._spell)
        point, comma = (r"\.", ",") if self._language in _DECIMAL_POINT else (",", r"\.")
        self._pattern = re.compile(
            rf"(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{comma}\u202f][0-9]{{3}})+)(?:{point}([0-9]+)|([^0-9]+))?"
        )

    @staticmethod
    def rules_for(language: str) -> str | None:
        """The nearest language that has rules, given a code such as `pt-BR`."""
        known = {name.lower(): name for name in RbnfEngine.get_supported_languages()} | {"nb": "no"}
        code = language.lower().replace("-", "_")
        return known.get(code) or known.get(code.partition("_")[0])

    def _spell(self, written: str) -> str | None:
        """A whole number, a decimal, a year, or an ordinal such as `3rd`. None for all else."""
        match = self._pattern.fullmatch(re.sub(r"\d", lambda digit: str(int(digit[0])), written))
        if not match or len(re.findall(r"\d", written)) > MAX_DIGITS:
            return None
        number, fraction, ending = int(re.sub("[^0-9]", "", match[1])), match[2], match[3]
        try:
            if ending:
                rules = _ORDINALS.get(self._language, {}).get(ending)
                return rules and self._engine.format_number(number, ruleset_names=[rules]).text
            if fraction:
                return self._decimal(number, fraction)
            is_year = len(written) == 4 and 1100 <= number < 2100 and self._language in _YEARS_IN_HUNDREDS
            return self._engine.format_number(number, FormatPurpose.YEAR if is_year else None).text
        except (RbnfError, ValueError, RecursionError):
            return None

    def _decimal(self, number: int, fraction: str) -> str | None:
        """The digits are said one by one, after the word that the rules put in 1.1, if they put one."""
        example = self._engine.format_number(Decimal("1.1")).text
        if not (match := re.fullmatch(r"(.+)(.+)\1", example)):
            return None
        whole, *digits = (self._engine.format_number(int(part)).text for part in [str(number), *fraction])
        return " ".join([whole, match[2].strip(), *digits])
