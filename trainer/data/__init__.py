"""Find, check and read photos and captions, and decide which view of which photo each sample shows."""

from .dataset import Dataset, Example, count_views, epoch_length, prompts
from .decoding import open_photo
from .forgetting import forgetting, photo_cache
from .gather import gather_photos, gather_subjects
from .inspection import describe
from .lengths import warn_of_long_prompts
from .references import open_reference, preview_references, reference_views
from .subjects import Photo, Subject
from .triggers import trigger_phrase, with_trigger_in_prompts
from .views import View
