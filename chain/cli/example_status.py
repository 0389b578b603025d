"""The exit status of the programs that pass examples on."""

import logging
from collections.abc import Callable

from chain.chainbin.example_tools import NoExamplesError

logger = logging.getLogger(__name__)


def exit_status(work: Callable[[], None]) -> int:
    """1, as in Kaldi, if `work` had no examples to write."""
    try:
        work()
    except NoExamplesError as error:
        logger.error("%s", error)
        return 1
    return 0
