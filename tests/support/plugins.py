"""What a plugin adds stays for the life of the process, unless a test removes it."""

from opgraph.frontends import ADDED_CONVERTERS
from opgraph.ops import ADDED_OPERATORS
from passes.program.user_pass import ADDED_PASSES


def forget_plugins():
    for added in (ADDED_CONVERTERS, ADDED_OPERATORS, ADDED_PASSES):
        added.clear()
