import random
import re
from collections.abc import Callable
from functools import cache, partial
from importlib import resources

from pmh_tasks.sst2.files import Sentence

_WORD = re.compile(r"(?<![\w'-])(?:(?P<article>an?) )?(?P<word>[a-z]+)(?![\w'-])", re.IGNORECASE)


def paraphrased(sentence: Sentence) -> Sentence:
    """A generated paraphrase: each word that has synonyms in ``synonyms.txt`` gives way to one of them."""
    return sentence._replace(text=_WORD.sub(_with_synonym, sentence.text))


def with_embedding_noise(sigma: float, sentence: Sentence) -> Sentence:
    """Only the model knows its embeddings' shape, so it draws the noise, from the seed that is fixed here."""
    return sentence._replace(noise=(sigma, random.getrandbits(32)))


SHIFTS: dict[str, Callable[[Sentence], Sentence]] = {
    **{f"noise_{sigma}": partial(with_embedding_noise, sigma) for sigma in (0.05, 0.1)},
    "paraphrase": paraphrased,
}


def _with_synonym(match: re.Match[str]) -> str:
    others = synonyms().get(match["word"].lower())
    if others is None:
        return match[0]
    word = random.choice(others)
    if match["article"] is None:
        return word
    return f"an {word}" if re.match(r"(?!usual)[aeiou]|honest", word) else f"a {word}"


@cache
def synonyms() -> dict[str, list[str]]:
    """Each listed word, and the others that can stand for it."""
    lines = resources.files("pmh_tasks.sst2").joinpath("synonyms.txt").read_text().splitlines()
    groups = [line.split() for line in lines if not line.startswith("#")]
    return {word: [other for other in group if other != word] for group in groups for word in group}
