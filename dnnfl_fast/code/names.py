"""New names for variables, methods and labels."""

import random
import re
from collections.abc import Callable

OBJECT_METHODS = frozenset(
    "clone equals finalize getClass hashCode notify notifyAll toString wait".split()
)

# No word here may be a Java keyword.
_SYNONYM_GROUPS = """
    get fetch obtain retrieve; set assign put store; add append insert attach
    remove delete discard drop; create make build construct; find search locate lookup
    check verify validate ensure; compute calculate evaluate derive; read load scan
    write emit save; start begin first; end stop last; init prepare setup; update refresh renew
    parse decode interpret; convert transform translate; run execute perform; copy duplicate replica
    size length extent; count number tally; sum total accumulator; i j k n; x y z w; a b c d
    index idx position pos; offset off shift; value val datum; result res outcome answer
    item element entry member; list items elements; array arr values; map table mapping
    name label title; key id identifier; text str string s; message msg note; buffer buf scratch
    e ex error failure; source src origin; target dest destination; input in incoming
    output out outgoing; obj object o instance; type kind sort; node vertex link; temp tmp interim
    max maximum upper; min minimum lower; flag marker indicator; old previous prior; next following
"""
_SYNONYMS = {
    word: [other for other in group.split() if other != word]
    for group in re.split("[;\n]", _SYNONYM_GROUPS)
    for word in group.split()
}
_PREFIXES = ("the", "my", "own", "given", "current", "local")
_WORDS = re.compile(r"[A-Z]?[a-z]+")


def choose_synonym(name: str, is_taken: Callable[[str], bool], rng: random.Random) -> str:
    """An available name: `name` with one word replaced or, failing that, with a prefix."""
    swapped = [
        name[: word.start()] + (other.title() if word[0].istitle() else other) + name[word.end() :]
        for word in _WORDS.finditer(name)
        for other in _SYNONYMS.get(word[0].lower(), ())
    ]
    prefixed = [prefix + name[0].upper() + name[1:] for prefix in _PREFIXES]
    for options in (swapped, prefixed):
        if available := [option for option in options if not is_taken(option)]:
            return rng.choice(available)
    while is_taken(name):
        name += str(rng.randrange(10))
    return name


def create_name(word: str, is_taken: Callable[[str], bool], rng: random.Random) -> str:
    """`word` if it is available, else a synonym."""
    return choose_synonym(word, is_taken, rng) if is_taken(word) else word
