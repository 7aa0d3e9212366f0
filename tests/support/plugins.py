"""What a plugin adds stays for the life of the process, unless a test removes it."""

from opgraph.frontends import ADDED_CONVERTERS
from opgraph.ops import ADDED_OPERATORS
from passes.program.user_pass import ADDED_PASSES
from shardtune.common.plugin_code import ADDED_CODE


def forget_plugins():
    for added in (ADDED_CODE, ADDED_CONVERTERS, ADDED_OPERATORS, ADDED_PASSES):
        added.clear()
