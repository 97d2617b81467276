"""Parsing of options that take several photo paths, such as `--like *.jpg`, beside free text."""

import os
from collections.abc import Iterable

import click

from nearshot.errors import UsageError

PHOTOS_METAVAR = "PHOTO..."
"""The metavar that makes `PhotoListCommand` give an option all the paths that follow it."""


class PhotoListCommand(click.Command):
    """A command that parses `--like a.jpg b.jpg` as `--like a.jpg --like b.jpg`.

    A click option takes a fixed number of values, so `b.jpg` would otherwise become query text.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeat each photo-list flag before each of its values, then parse as usual."""
        value_flags: set[str] = set()
        photo_list_flags: set[str] = set()
        for parameter in self.params:
            if isinstance(parameter, click.Option) and not parameter.is_flag:
                value_flags.update(parameter.opts)
                if parameter.metavar == PHOTOS_METAVAR:
                    photo_list_flags.update(parameter.opts)
        return super().parse_args(ctx, _repeat_flags(args, value_flags, photo_list_flags))


def reject_paths_in_text(words: Iterable[str], options_hint: str) -> None:
    """Raise `UsageError` if one of `words` is a photo file or the path of a directory.

    `options_hint` names the options that accept such a path, for the error message.
    """
    for word in words:
        if os.path.isfile(word) and _has_photo_suffix(word):
            raise UsageError(f"{word} is a photo, not query text. Put it after {options_hint}.")
        if os.path.isdir(word) and os.path.dirname(word):
            raise UsageError(
                f"{word} is a directory, not query text. Put it after {options_hint}, "
                "or repeat the option that it belongs to."
            )


def _repeat_flags(
    arguments: list[str], value_flags: set[str], photo_list_flags: set[str]
) -> list[str]:
    """Return `arguments` with a photo-list flag inserted before each additional path of its list.

    `value_flags` are all flags that take a value, including `photo_list_flags`.
    """
    rewritten_arguments: list[str] = []
    argument_stack = list(reversed(arguments))
    has_text = False
    while argument_stack:
        argument = argument_stack.pop()
        rewritten_arguments.append(argument)
        if argument == "--":
            rewritten_arguments.extend(reversed(argument_stack))
            break
        if not argument.startswith("-"):
            has_text = True

        flag, _, value = argument.partition("=")
        if argument in value_flags and argument_stack:
            value = argument_stack.pop()
            rewritten_arguments.append(value)
        if flag in photo_list_flags:
            path_count = _count_additional_paths(reversed(argument_stack), value, has_text)
            for _ in range(path_count):
                rewritten_arguments.extend([flag, argument_stack.pop()])
    return rewritten_arguments


def _count_additional_paths(arguments: Iterable[str], first_path: str, has_text: bool) -> int:
    """Return how many leading `arguments` continue the list that starts with `first_path`.

    The bare name of an existing entry does so if the text precedes the option (`has_text`), or if
    another path follows it, as when `*` matches photos and subdirectories.
    """
    path_count = 0
    for position, argument in enumerate(arguments, start=1):
        if argument.startswith("-"):
            break
        if _is_additional_path(argument, first_path) or (has_text and os.path.lexists(argument)):
            path_count = position
        elif not os.path.lexists(argument):
            break
    return path_count


def _is_additional_path(argument: str, first_path: str) -> bool:
    """Return whether `argument` continues the list that starts with `first_path`.

    A bare word stays text even if the working directory has an entry of that name, as in
    `--like cat.jpg beach`, unless the list started with a directory and it is one too.
    """
    if _has_photo_suffix(argument):
        return True  # Even if the file is missing, so that a mistyped path is an error.
    has_separator = bool(os.path.dirname(argument))
    if os.path.isdir(argument):
        return has_separator or os.path.isdir(first_path)
    return os.path.lexists(argument) and (has_separator or "." in argument)


def _has_photo_suffix(argument: str) -> bool:
    from nearshot.media.formats import IMAGE_SUFFIXES

    return os.path.splitext(argument)[1].lower() in IMAGE_SUFFIXES
