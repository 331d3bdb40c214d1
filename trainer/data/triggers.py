"""From a caption as it was written to the prompts that are trained on: with the trigger, and perhaps shuffled."""

import re
from collections.abc import Sequence

from ..base.errors import BadInput
from ..base.seeds import derive_seed
from ..config import Settings
from .captions import tidy
from .subjects import Subject

# A caption is shown in this many orders, so that every prompt can be cached.
ORDERS = 8

_PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)
_FILLER = {"a", "an", "the", "of", "in", "on", "with", "photo", "picture", "image", "style"}


def with_trigger(text: str, prompt: str, settings: Settings) -> str:
    """`text` with `[trigger]` filled in, after --caption_prefix unless it has those words already."""
    text, prefix = _filled_in(text, prompt, settings)
    return text if _has(text, prefix) else f"{prefix} {text}"


def is_changed_by_prefix(text: str, prompt: str, settings: Settings) -> bool:
    return not _has(*_filled_in(text, prompt, settings)) or (has_placeholder(text) and not prompt)


def _filled_in(text: str, prompt: str, settings: Settings) -> tuple[str, str]:
    prefix = tidy(settings.caption_prefix or "")
    triggers = [each for each in (prompt, prefix.rstrip(" ,")) if each and not _PLACEHOLDER.search(each)]
    if not triggers and _PLACEHOLDER.search(f"{prefix} {text}"):
        raise BadInput("Nothing says what [trigger] stands for. Give an --instance_prompt such as 'sks dog'.")
    text, prefix = (_PLACEHOLDER.sub(lambda _: triggers[0], each) for each in (text, prefix))
    return text, prefix


def with_trigger_in_prompts(settings: Settings, subjects: Sequence[Subject]) -> Settings:
    """`settings` with `[trigger]` filled in, in the prompts that are drawn."""
    if settings.train_data_dir:
        meanings = {subject.prompt for subject in subjects}
    else:
        meanings = {tidy(given.instance_prompt or "") for given in settings.each_subject()}
    for name in ("validation_prompt", "export_prompt"):
        if any(map(has_placeholder, texts := getattr(settings, name))):
            settings = settings.replace(**{name: [spelled_out(text, meanings, f"--{name}") for text in texts]})
    return settings


def spelled_out(text: str, meanings: set[str], origin: str) -> str:
    """A prompt to draw, with `[trigger]` replaced by the one instance prompt among `meanings`."""
    trigger, *others = meanings
    if has_placeholder(text) and (others or not trigger or has_placeholder(trigger)):
        raise BadInput(f"{origin} has [trigger], and no single instance prompt says what it is. Write the words out.")
    return trigger.join(_PLACEHOLDER.split(text))


def has_placeholder(text: str | None) -> bool:
    return bool(_PLACEHOLDER.search(text or ""))


def trigger_phrase(subject: Subject, settings: Settings) -> str:
    """Words that call up the subject, and that were trained on. Failing all else, a caption is the best guide."""
    trained = _trained(subject)
    offered = filter(None, (subject.prompt, tidy(settings.caption_prefix or "").rstrip(" ,")))
    return next((phrase for phrase in offered if any(_has(text, phrase) for text in trained)), trained[0])


def untrained_words(subject: Subject) -> list[str]:
    """The telling words of the subject's prompt that no photo is shown with."""
    trained = " ".join(_trained(subject))
    words = dict.fromkeys(re.findall(r"\w+", subject.prompt))
    return [word for word in words if word.casefold() not in _FILLER and not _has(trained, word)]


def orders(caption: str, settings: Settings) -> list[str]:
    """The forms in which a caption may be shown, each as likely as the next."""
    if not settings.shuffle_caption:
        return [caption]
    parts = [part.strip() for part in caption.split(",") if part.strip()]
    kept, loose = parts[: settings.keep_tokens], parts[settings.keep_tokens :]

    def shuffled(order: int) -> list[str]:
        return sorted(loose, key=lambda part: derive_seed(settings.seed, "caption order", caption, order, part))

    return [", ".join(kept + shuffled(order)) for order in range(ORDERS)]


def _trained(subject: Subject) -> list[str]:
    return [photo.caption or subject.prompt for photo in subject.photos]


def _has(text: str, phrase: str) -> bool:
    """As whole words, but for scripts that put no spaces between them."""
    words = re.escape(phrase.rstrip(" ,").casefold())
    return not words or bool(re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", text.casefold()))
