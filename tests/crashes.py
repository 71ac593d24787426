"""What a crash would leave of a folder, at each point of some work."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest


@contextmanager
def crash_images(folder, calls=("write", "pwrite", "fsync", "fdatasync", "replace", "unlink")):
    """Gives a list, which gains a copy of the folder before each of these calls, if it has changed."""
    images, seen, lock = [], [None], threading.Lock()

    def with_image(act):
        def acting(*args, **options):
            with lock:
                files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
                if files != seen[-1]:
                    seen.append(files)
                    images.append(shutil.copytree(folder, folder.parent / f"{len(images)}" / folder.name))
                return act(*args, **options)

        return acting

    with pytest.MonkeyPatch.context() as patch:
        for name in calls:
            patch.setattr(os, name, with_image(getattr(os, name)))
        yield images
