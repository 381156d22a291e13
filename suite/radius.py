"""Reading a radius from text, where those of byte images are usually fractions."""


def radius(text: str) -> float:
    """The value of a decimal, or of a fraction such as "2/255". Other text is a `ValueError`."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except ZeroDivisionError:
        raise ValueError(f"{text} divides by zero") from None
