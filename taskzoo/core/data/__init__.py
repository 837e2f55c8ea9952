"""The contract that every task's data fills in. The other files here find, split and load it."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, cast

import torch
from pydantic import Field
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from taskzoo.core.arguments import RemembersArguments
from taskzoo.core.bounds import MAX_BATCH, bounded
from taskzoo.core.checkpoint import Description
from taskzoo.core.data import finding, loaders
from taskzoo.core.data.dividing import SplitKeys, check_folds, divided, for_folds
from taskzoo.core.data.listing import Fact, Listing
from taskzoo.core.data.loaders import Clip
from taskzoo.core.data.packed import Packed
from taskzoo.core.data.problems import summarise
from taskzoo.core.data.samples import BatchT, Samples, unpacked
from taskzoo.core.data.scored import choose_scored, may_be_data_of
from taskzoo.core.data.seen import Content, Digests, Seen, digests_of
from taskzoo.core.data.split_names import SplitNames, refuse_doubtful
from taskzoo.core.data.splitter import Place, choose_held_out
from taskzoo.core.items import ItemT, fingerprint
from taskzoo.core.outputs import PredictOptions
from taskzoo.errors import DataError, UserError
from taskzoo.io.digests import FileHash
from taskzoo.io.files import file_hash
from taskzoo.io.urls import as_named

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
CAUSES_SHOWN = 10
#: Raised whenever a folder comes to list, pair or group its files otherwise, or a seed to give another sample.
LISTING_RULES = 4

BatchSize = Annotated[int, Field(ge=1, le=MAX_BATCH)]


def _expanded(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


class DataModule(LightningDataModule, RemembersArguments, Generic[ItemT, BatchT]):
    """A subclass says what is in a folder (`discover`) and how to read one item (`load`).

    A sample is a `batch_type` without the batch axis, whose first fields are `name` and `seed`.
    Tensors, arrays and numbers are stacked; anything else becomes a list with one entry per sample.
    A field that is None in every sample stays None.
    Constructors read no files. Each `prepare_*` method leaves all that it has found in `listing`.

    Args:
        root: the folder, pack or URL of the data. It may have `train`, `val` and `test` splits of its own.
        val_root: validation data that lies elsewhere.
        test_root: test data that lies elsewhere.
        demo: use the bundled data where there is no `data.root`.
        split: what `eval` scores. `auto` is what the run held out, or in another folder its validation split, its
            test split or every file. Only `all` and `train` score samples that were trained on, in validation too.
        val_fraction: the share of the sources that is held out where there is no validation data.
        split_seed: chooses those sources.
        batch_size: the most samples that a device takes at a time in training.
        val_batch_size: samples, tiles or frames per call of the network in validation and `predict`. It never changes
            a score.
        num_workers: loader processes per device. `auto` is up to 8 beside a GPU, and none on a CPU.
        on_error: `stop` at a bad file, or `skip` and count it.
        seed: decides the order of samples and their augmentation. A run sets it to its own `seed`.
        folds: cross-validate, by dealing the training sources into this many parts.
        fold: the part that validates, counted from 0.
        train_on: shell patterns of the folders and label files that are training data, whatever their names suggest.
    """

    batch_type: ClassVar[type]
    #: Arguments besides the paths that say where the data is. The others are preprocessing, which `eval` and
    #: `predict` take from the checkpoint.
    locations: ClassVar[tuple[str, ...]] = ("demo", "format", "train_on")
    #: What a file in `contents` is known by.
    file_hash: FileHash = staticmethod(file_hash)
    #: Arguments besides the roots that name the user's own data. Giving one makes `preset=auto` choose `full`.
    sources: ClassVar[tuple[str, ...]] = ()
    #: A subclass's arguments that decide the split or what a sample means, which a resumed run cannot change.
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    #: Arguments that fine-tuning takes from `weights=`, unless the experiment or the user sets them.
    carried: ClassVar[tuple[str, ...]] = ()
    #: Arguments that `eval` and `predict` do not read.
    training_only: ClassVar[tuple[str, ...]] = ()
    #: Where the user gives one of these arguments, those listed with it do not come from `weights=` either.
    belongs_with: ClassVar[dict[str, tuple[str, ...]]] = {}
    #: Arguments whose saved `_target_` `predict` leaves out, so that the user need not allow that code.
    unused_by_predict: ClassVar[tuple[str, ...]] = ()

    #: A resumed run keeps the rules that it began with, so that it goes on with the same samples.
    listing_rules = Fact[int]()
    #: The `clip_of` each input of `predict` that has one, by name.
    clips = Fact[dict[str, Clip]]()
    #: So many consecutive training samples share a micro-batch. The plan reads an argument of this name.
    kept_together = 1

    @bounded("data")
    def __init__(
        self,
        *,
        root: str | Path | None = None,
        val_root: str | Path | None = None,
        test_root: str | Path | None = None,
        demo: bool = False,
        split: Literal["auto", "all", "train", "val", "test"] = "auto",
        val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        split_seed: int = 0,
        batch_size: BatchSize = 8,
        val_batch_size: BatchSize = 1,
        num_workers: Annotated[int, Field(ge=0, le=512)] | Literal["auto"] = 0,
        on_error: Literal["stop", "skip"] = "stop",
        seed: int = 0,
        folds: Annotated[int, Field(ge=2, le=10_000)] | None = None,
        fold: int = 0,
        train_on: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        check_folds(folds, fold, val_root)
        self.root = _expanded(root)
        self.val_root = _expanded(val_root)
        self.test_root = _expanded(test_root)
        self.demo = demo
        self.split = split
        self.val_fraction = val_fraction
        self.split_seed = split_seed
        self.batch_size = batch_size
        self.val_batch_size = val_batch_size
        self.num_workers: int | str = num_workers
        self.on_error: str = on_error
        self.seed = seed
        self.folds = folds
        self.fold = fold
        self.train_on = [str(name) for name in train_on or ()]
        #: How many samples lie between a video's training and validation parts. None is the usual share.
        self.val_gap: int | None = None
        self.listing: Listing[ItemT] = Listing()
        self.listing_rules = LISTING_RULES
        self.clips = {}
        #: What the weights have seen before this run.
        self.seen = Seen()
        self.skip_log: Path | None = None
        #: In `eval` and `predict`, the `split_record` of the run that the weights come from.
        self.trained_on: dict[str, Any] = {}
        #: The names of the inputs that a stopped `predict` has done.
        self.predicted: frozenset[str] = frozenset()
        self.predict_options = PredictOptions()
        self._reported: list[str] = []
        self._shared_files: set[tuple[Path, ...]] = set()
        self._doubtful: finding.Doubtful = {}

    # How a subclass reads. It defines `load` or `load_packed`, and likewise for inputs.

    def load(self, item: ItemT, seed: int, train: bool) -> BatchT:
        """Read one sample, augmented if `train`. All randomness comes from `seed`."""
        return unpacked(self.load_packed(item, seed, train))

    def load_packed(self, item: ItemT, seed: int, train: bool) -> BatchT | Packed[BatchT]:
        """As `load`, but the sample may be `Packed`. The loaders call this unless `load` is overridden."""
        raise NotImplementedError(f"{type(self).__name__} must define load.")

    def load_input(self, item: ItemT, seed: int) -> Any:
        """Read one of `predict_items` as a NamedTuple for `Task.infer`."""
        return unpacked(self.load_packed_input(item, seed))

    def load_packed_input(self, item: ItemT, seed: int) -> Any:
        """As `load_input`, but it may be `Packed`. The loaders call this unless `load_input` is overridden."""
        return self.load(item, seed, train=False)

    def load_frame(self, item: ItemT, seed: int, number: int) -> Any:
        """Read one frame of an item with a clip, as `load_packed_input` would a still. Its `name` is the item's."""
        raise NotImplementedError

    # How it lists and describes its data.

    def discover(self, root: Path) -> dict[str, list[ItemT]]:
        """List the items under `root` in a fixed order: `train`, and `val` or `test` if it has them.

        Pass what is wrong with single items to `report` and go on, so that users see every problem at once.
        """
        raise NotImplementedError

    def demo_items(self) -> dict[str, list[ItemT]]:
        """List the bundled data, like `discover`."""
        raise UserError("This task has no demo data. Name a folder with data.root=DIR.")

    def check(self, item: ItemT) -> None:
        """Raise DataError for an item that cannot be used. Runs on all items at start-up: headers only."""

    def contents(self, item: ItemT) -> Sequence[Content]:
        """Say what an item shows, so that it is known again in a copy or under another name.

        By default that is its files' bytes. Override it for items without files, or that share one, as rows do.
        """
        return [item.files] if item.files and item.files not in self._shared_files else []

    def places(self, items: Sequence[ItemT], held_out: Sequence[str]) -> list[Place]:
        """Say which items belong together, and in what order. A run that has begun passes what it held out."""
        return [Place(item.source, item.source) for item in items]

    def review_split(self, listing: Listing[ItemT]) -> None:
        """Warn about what is amiss in the `train` and `val` items that have just been chosen."""

    def describe(self) -> dict[str, Any]:
        """Plain values read off the training data, for the model's and task's arguments of those names."""
        return {}

    def predict_items(self, inputs: Sequence[Path], count: int | None) -> list[ItemT]:
        """List what `predict` works on, given its `input` and `count` keys."""
        raise UserError("This task's DataModule does not define predict_items.")

    def clip_of(self, item: ItemT) -> Clip | None:
        """Say which frames one of `predict_items` covers, if it is of a video. `predict_options` chooses them."""
        return None

    def survey(self, item: ItemT) -> Iterable[tuple[str, str]]:
        """Read the whole item and yield facts for `check` to count, such as ("depth", "16 bits")."""
        self.load(item, 0, train=False)
        return ()

    def draw(self, sample: BatchT) -> Tensor | None:
        """Picture one unbatched sample with its labels, 3 x H x W in 0..1, for the sheet of `check`."""
        return None

    def listed_from(self) -> list[Path]:
        """Name all the folders and files that decide the listing, if a large one may be kept in the cache."""
        return []

    def report(self, problem: DataError) -> None:
        """Note one unusable item."""
        self._reported.append(str(problem))

    # The listing.

    @property
    def items(self) -> Mapping[str, Sequence[ItemT]]:
        return self.listing.items

    @items.setter
    def items(self, items: Mapping[str, Sequence[ItemT]]) -> None:
        self.listing = replace(self.listing, items=items)

    @property
    def problems(self) -> list[str]:
        """Those of the listing, and any that were reported since."""
        return list(dict.fromkeys([*self.listing.problems, *self._reported]))

    @property
    def held_out(self) -> list[str]:
        return self.listing.held_out

    @property
    def already_trained(self) -> int:
        return self.listing.already_trained

    def find(self) -> dict[str, list[ItemT]]:
        """List the data as it lies on disk. Override it for data that is not under `root`."""
        found, doubtful = finding.in_roots(self)
        self._doubtful |= doubtful
        return found

    @property
    def split_names(self) -> SplitNames:
        return SplitNames(self.train_on, whole_words=self.listing_rules < 3)

    def follows_folder_names(self, found: dict[str, list[ItemT]]) -> bool:
        """Whether a training item in a folder such as `val2017` belongs to that split instead."""
        return True

    def usable(self, items: Iterable[ItemT]) -> list[ItemT]:
        """Return the items that pass `check`, and report the others."""
        kept = []
        for item in items:
            try:
                self.check(item)
            except DataError as problem:
                self.report(problem)
            else:
                kept.append(item)
        return kept

    def settle_problems(self) -> None:
        """Stop on what was reported, or list it under `on_error=skip`."""
        if not (problems := self.problems):
            return
        self.listing = replace(self.listing, problems=tuple(problems))
        shown = "\n".join(summarise(problems, CAUSES_SHOWN))
        if self.on_error == "stop":
            raise UserError(
                f"The data has {len(problems)} problem(s):\n{shown}\n"
                "Mend them, or leave these files out with data.on_error=skip."
            )
        log.warning("Skipping %d bad file(s):\n%s", len(problems), shown)

    def skipped(self) -> list[str]:
        """What was left out so far: at start-up, and by the loaders of every rank."""
        logged = self.skip_log is not None and self.skip_log.is_file()
        later = self.skip_log.read_text(encoding="utf-8").splitlines() if self.skip_log and logged else []
        return list(dict.fromkeys([*self.problems, *later]))

    def find_usable(self) -> Listing[ItemT]:
        """List the data, undivided and without the items that fail `check`."""
        found = finding.usable_items(self)
        self.settle_problems()
        self._shared_files = finding.shared_files(found)
        return Listing(
            found,
            self.listing.facts,
            self.listing.problems,
            fingerprint(found.get("train", [])),
            fold=self.split_keys.fold_record,
            seen=self.seen,
        )

    def choose_sources(self, sources: Iterable[str]) -> list[str]:
        """Return those of two or more whole sources that a new run holds out."""
        return choose_held_out(sources, self.val_fraction, self.split_seed)

    def digests(self, items: Sequence[ItemT]) -> list[Digests]:
        return digests_of([self.contents(item) for item in items], self.file_hash)

    @property
    def split_keys(self) -> SplitKeys:
        return SplitKeys(**{each.name: getattr(self, each.name) for each in fields(SplitKeys)})

    def prepare_training(self, held_out: Sequence[str] = ()) -> None:
        """Find, check and split the data. A resumed run passes the sources that it held out."""
        found = self.find_usable()
        if self._doubtful:
            folders = dict.fromkeys(self._doubtful.get(item.files) for item in found.items.get("train", []))
            refuse_doubtful(list(filter(None, folders)))
            self._doubtful = {}
        self.listing = divided(for_folds(found, self.split_keys), self.split_keys, held_out)
        if self.folds and not self.held_out:
            raise UserError(
                "data.folds: this data is not split by source. Add sources, or leave the key out."
            )

    def prepare_scoring(self, trained_on: dict[str, Any] | None = None) -> str:
        """Choose what `eval` scores, given a checkpoint's `split_record`. Returns the choice in words."""
        self.trained_on = trained_on or {}
        # Other rules could put the run's training files among its held-out ones.
        if self.split != "all" and may_be_data_of(self.root, self.trained_on):
            self.listing_rules = self.trained_on.get("listing_rules", 1)
        self.listing, words = choose_scored(self.find_usable(), self.split_keys, self.trained_on)
        return words

    def prepare_predicting(self, inputs: Sequence[Path], count: int | None = None) -> None:
        """Find and check what `predict` works on."""
        self._reported = []  # a copy of this object must not report to the original
        items = self.usable(self.predict_items(inputs, count))
        self.settle_problems()
        if not items and not inputs:
            raise UserError("No input was given. Add input=FILE or input=DIR.")
        if not items:
            raise UserError(f"input: nothing to predict on in {', '.join(map(str, inputs))}.")
        self.listing = self.listing.with_split("predict", items)
        self.clips = {item.name: clip for item in items if (clip := self.clip_of(item))}

    def split_record(self) -> dict[str, Any]:
        """What a run keeps of its split."""
        root = None if self.root is None else as_named(self.root)
        return {"root": root, "listing_rules": self.listing_rules, **self.listing.split_record()}

    # Samples and loaders.

    def overrides(self, method: str) -> bool:
        """Whether `load` or `load_input` is a subclass's own, which then decides what a sample is."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(DataModule, method)

    @property
    def is_built_in(self) -> bool:
        """Whether the class is taskzoo's own, which needs only its listing, and can read in a thread or from memory."""
        return type(self).__module__.startswith("taskzoo.")

    @property
    def streamed(self) -> dict[str, range]:
        """The frames of each input of `predict` that is read frame by frame."""
        return {name: clip.frames for name, clip in self.clips.items() if clip.is_streamed}

    def dataset(self, split: str) -> Samples[ItemT, BatchT]:
        """Return the samples of `train`, `val`, `test` or `predict`."""
        return loaders.samples_of(self, split)

    def plain_training_batches(self, limit: int) -> Iterator[BatchT]:
        """Yield up to `limit` evenly spread training samples, unaugmented, for fitting a baseline.

        Data that is only scored has none, and yields the scored samples.
        """
        return loaders.plain_batches(self, limit)

    def training_batch(self, device: torch.device, size: int | None = None) -> BatchT:
        """Return a run's first `size` samples, by default `batch_size`, as a batch on `device`. It needs no Trainer."""
        return cast(BatchT, loaders.first_batch(self, size or self.batch_size, device))

    def loader_for_steps(
        self, steps: Callable[[], range], device: torch.device | None = None
    ) -> DataLoader[Any]:
        """Return a loader of the training batches of these steps. `steps` is asked anew at each pass.

        Packed batches are unpacked on `device`, which by default is the Trainer's, or else the CPU.
        """
        return loaders.for_training(self, steps, device)

    def inference_loader(self, split: str, left_out: Container[str] = ()) -> DataLoader[Any]:
        """Go once through a split, without the names in `left_out`. Each step is a list with a batch per shape."""
        return loaders.for_inference(self, split, left_out)

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        if not self.items and stage != "predict":
            # Under a user's own Trainer, a task that was loaded from weights says what those have seen.
            description = getattr(self.trainer and self.trainer.lightning_module, "description", None)
            if isinstance(description, Description):
                self.seen = Seen.in_record(description.split)
            self.prepare_training()

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader_for_steps(partial(loaders.remaining_steps, self))

    def val_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.inference_loader("predict", self.predicted)

    def __getstate__(self) -> dict[str, Any]:
        # Spawned workers get a pickle of this object through `load`.
        return self.__dict__ | {"trainer": None}


AnyData = DataModule[Any, Any]
