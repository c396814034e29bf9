"""Copies of the working tree, for tests that build from it or leave files in it."""

import shutil

from scripts.cache import CHECKOUT, run


def copy_checkout(copy):
    """A git repository of what a clone would hold, uncommitted changes included."""
    listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(lambda name: (CHECKOUT / name).is_file(), listing.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, copy / name)
    run("git", "init", copy)
    commit(copy)
    return copy


def commit(repository):
    run("git", "-C", repository, "add", "--all")
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", "-C", repository, *identity, "commit", "--no-gpg-sign", "--message", "Publish")
