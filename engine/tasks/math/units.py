"""Units of measure, so that 5 m is not 5 kg. None is converted into another."""

import re

_SPELLINGS = """mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inches,
    ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne,
    ml milliliter millilitre, l liter litre, gal gallon, ms millisecond, s sec second, min minute, h hr hour, day, week,
    month, year, am, pm, cent, dollar, euro, celsius, fahrenheit, mph, km/h kph, m/s,
    j joule, w watt, n newton, v volt"""
_UNITS = {word: words[0] for words in map(str.split, _SPELLINGS.split(",")) for word in words}
_WITH_UNIT = re.compile(r"(.*[\d})]) ?([A-Za-z][A-Za-z./]*)(?:\^\{?([23])\}?)?")


def split_unit(text: str) -> tuple[str, str] | None:
    """Returns the value and the unit of `5 metres` or `3 cm^2`."""
    text = re.sub(r"(square|cubic) (\w+)$", lambda found: f"{found[2]}^{2 + (found[1] == 'cubic')}", text)
    found = _WITH_UNIT.fullmatch(text)
    if not found or (len(found[2]) == 1 and text[found.end(1)] != " "):  # 5m may be a product
        return None
    word = found[2].replace(".", "").lower()
    unit = _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)
    return (found[1], unit + (found[3] or "")) if unit else None
