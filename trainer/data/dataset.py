"""Which picture and prompt each sample shows: a pure function of the seed and the sample's position in the run."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..base.seeds import derive_seed
from ..config import Settings
from .subjects import Photo, Subject
from .triggers import orders
from .views import Size, View, buckets, nearest

# Random crops come from this many positions, so that every latent can be cached. It is odd, to include the middle.
CROPS = 9
MAX_PASS = 1_000_000


@dataclass(frozen=True)
class Example:
    view: View
    prompt: str
    weight: float


@dataclass(frozen=True)
class _Entry:
    subject: int
    photo: Photo
    size: Size


def prompts(subjects: Sequence[Subject], settings: Settings) -> list[str]:
    """Every prompt that a photo or class image can be shown with, once."""
    shown = [text for each in subjects for photo in each.photos for text in _texts(photo, each.prompt, settings)]
    shown += [subject.class_prompt for subject in subjects if subject.class_prompt]
    captions = dict.fromkeys(photo.caption for each in subjects for photo in each.class_photos if photo.caption)
    shown += [text for caption in captions for text in orders(caption, settings)]
    shown += [photo.caption for subject in subjects for photo in subject.held_out if photo.caption]
    return list(dict.fromkeys([*shown, ""] if settings.caption_dropout else shown))


def _texts(photo: Photo, prompt: str, settings: Settings) -> list[str]:
    return orders(photo.caption, settings) if photo.caption else [prompt]


def own_views(photo: Photo, settings: Settings, multiple: int) -> list[View]:
    """Every crop that a photo can get in its own bucket."""
    size = nearest(photo, buckets(settings, multiple))
    positions = [0.5] if settings.center_crop else [place / (CROPS - 1) for place in range(CROPS)]
    flips = (False, True) if settings.random_flip else (False,)
    return [View.at(position, photo, size, flip) for flip in flips for position in positions]


def count_views(subjects: Sequence[Subject], settings: Settings, multiple: int) -> int:
    """About how many latents a long run needs. Class images count as square."""
    photos = Counter((photo.width, photo.height) for subject in subjects for photo in subject.photos)
    examples = {(photo.width, photo.height): photo for subject in subjects for photo in subject.photos}
    crops = sum(count * len(set(own_views(examples[size], settings, multiple))) for size, count in photos.items())
    classes = len({subject.class_dir for subject in subjects if subject.class_dir}) * settings.num_class_images
    return (crops + classes * (1 + settings.random_flip)) * len(settings.resolutions)


def showings(subjects: Sequence[Subject]) -> list[int]:
    """How often one pass shows each photo of each subject: their repeats, in lowest terms."""
    common = math.gcd(*(subject.repeats for subject in subjects))
    return [subject.repeats // common for subject in subjects]


def epoch_length(subjects: Sequence[Subject], settings: Settings) -> int:
    """The samples that --num_train_epochs and --validation_epochs count as one epoch, as diffusers' scripts do."""
    photos = sum(len(subject.photos) * subject.repeats for subject in subjects) * settings.repeats
    return max(
        photos, len({subject.class_dir for subject in subjects if subject.class_dir}) * settings.num_class_images
    )


class Dataset:
    """An endless run of epochs, each of which shows every photo, as often as its repeats say. A batch may span some."""

    def __init__(self, subjects: Sequence[Subject], settings: Settings, multiple: int) -> None:
        self._subjects = subjects
        self._settings = settings
        sizes = buckets(settings, multiple)
        times = showings(subjects)
        self._entries = [
            _Entry(index, photo, nearest(photo, sizes))
            for index, subject in enumerate(subjects)
            for photo in subject.photos * times[index]
        ]
        self._per_epoch = Counter(entry.subject for entry in self._entries)
        self._has_shapes = len({entry.size for entry in self._entries}) > 1
        self._buckets = [buckets(settings, multiple, side) for side in reversed(settings.resolutions)]
        photos = [photo for subject in subjects for photo in subject.photos]
        self.sizes = sorted({nearest(photo, sizes) for sizes in self._buckets for photo in photos})
        self.held_out = [self._plain(photo) for subject in subjects for photo in subject.held_out]
        self._epoch = lru_cache(maxsize=4)(self._arrange_epoch)
        self._class_order = lru_cache(maxsize=4 * len(subjects))(self._arrange_class)

    def __len__(self) -> int:
        """The number of samples in an epoch."""
        return len(self._entries)

    def batch(self, first: int, count: int) -> list[tuple[Example, ...]]:
        """Samples [first, first + count), all of one size: each a photo, and under prior preservation a class image."""
        start, resolution = self._schedule(first, count)
        drawn = []
        for index in range(start, start + count):
            epoch, place = divmod(index, len(self))
            head = (start - epoch * len(self)) % count  # the epoch's samples that come before a batch begins
            drawn.append(self._epoch(epoch, head, count)[place])
        # Where shapes had to be mixed, a random member decides, and so each shape prevails as often as it occurs.
        size = nearest(drawn[self._draw("size", first) % count][0].photo, self._buckets[resolution])
        return [self._sample(index, entry, turn, size) for index, (entry, turn) in enumerate(drawn, first)]

    def _schedule(self, first: int, count: int) -> tuple[int, int]:
        """Where in the order of photos a batch begins, and at which resolution it shows them.

        An epoch's worth of batches is gone through once for each resolution. The resolutions take turns from one batch
        to the next, and move on by one each time through, so that every batch meets every one.
        """
        batches, resolutions = math.ceil(len(self) / count), len(self._buckets)
        lap, offset = divmod(first, batches * count)
        stretch, repeat = divmod(lap, resolutions)
        return stretch * batches * count + offset, (offset // count + repeat) % resolutions

    def _sample(self, index: int, entry: _Entry, turn: int, size: Size) -> tuple[Example, ...]:
        subject = self._subjects[entry.subject]
        dropped = self._draw("caption", index) < self._settings.caption_dropout * 2**63
        prompt = "" if dropped else self._prompt(entry.photo, subject.prompt, "photo", index)
        instance = Example(self._view(entry.photo, size, "photo", index), prompt, subject.weight)
        if not subject.class_photos:
            return (instance,)
        lap, place = divmod(turn, len(subject.class_photos))
        photo = subject.class_photos[self._class_order(entry.subject, lap)[place]]
        prompt = self._prompt(photo, subject.class_prompt or "", "class", index)
        return instance, Example(self._view(photo, size, "class", index), prompt, subject.weight)

    def _plain(self, photo: Photo) -> Example:
        """Its middle at the largest resolution, with nothing left to chance."""
        view = View.at(0.5, photo, nearest(photo, self._buckets[0]), False, self._settings.image_interpolation_mode)
        return Example(view, photo.caption or "", 1.0)

    def _prompt(self, photo: Photo, fallback: str, role: str, index: int) -> str:
        texts = _texts(photo, fallback, self._settings)
        return texts[self._draw("wording", role, index) % len(texts)]

    def _view(self, photo: Photo, size: Size, role: str, index: int) -> View:
        settings = self._settings
        position = 0.5 if settings.center_crop else self._draw("crop", role, index) % CROPS / (CROPS - 1)
        flip = settings.random_flip and self._draw("flip", role, index) % 2 == 1
        return View.at(position, photo, size, flip, settings.image_interpolation_mode)

    def _arrange_epoch(self, epoch: int, head: int, count: int) -> list[tuple[_Entry, int]]:
        """The epoch's photos in order, each with how many samples its subject has had before it."""
        entries = [self._entries[index] for index in self._shuffled(range(len(self)), "order", epoch)]
        if self._has_shapes:
            entries = self._by_shape(entries, epoch, head, count)
        turns = Counter({index: epoch * samples for index, samples in self._per_epoch.items()})
        arranged = []
        for entry in entries:
            arranged.append((entry, turns[entry.subject]))
            turns[entry.subject] += 1
        return arranged

    def _by_shape(self, entries: list[_Entry], epoch: int, head: int, count: int) -> list[_Entry]:
        """As many batches of one shape as there can be. What is left over is batched with the shapes nearest to it."""
        shapes = defaultdict(list)
        for entry in entries:
            shapes[entry.size].append(entry)
        whole, spare = [], []
        # The direction alternates, so that the end of one epoch and the head of the next, which share a batch, agree.
        for size in sorted(shapes, key=lambda size: size[0] / size[1], reverse=epoch % 2 == 1):
            odd = len(shapes[size]) % count
            spare += shapes[size][:odd]
            whole += shapes[size][odd:]
        if len(spare) < head:
            spare, whole = spare + whole[:count], whole[count:]
        end = len(spare) - max(0, len(spare) - head) % count
        middle = whole + spare[head:end]
        starts = self._shuffled(range(0, len(middle), count), "batches", epoch)
        return spare[:head] + [entry for start in starts for entry in middle[start : start + count]] + spare[end:]

    def _arrange_class(self, subject: int, lap: int) -> list[int]:
        return self._shuffled(range(len(self._subjects[subject].class_photos)), "class", subject, lap)

    def _shuffled(self, items: Iterable[int], *purpose: str | int) -> list[int]:
        # Not random.shuffle, whose result may change with the version of Python.
        return sorted(items, key=lambda item: self._draw(*purpose, item))

    def _draw(self, *purpose: str | int) -> int:
        return derive_seed(self._settings.seed, "photos", *purpose)
