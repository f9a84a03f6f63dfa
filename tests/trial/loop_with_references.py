"""Tracked objects that refer to the loop. Release 0.1.0 ran `run(folder, 2)` to write format_1_loop."""

import random

from tune_resume import Loop, SaveFailed


class Logger:
    def __init__(self, loop):
        self.loop = loop
        self.report = loop.report
        self.lines = []


def run(folder, steps):
    loop = Loop(folder)
    logger = Logger(loop)
    loop.track(logger=logger)
    for step in loop.steps(steps):
        if step == 0:
            loop.state.update(loop=loop, report=loop.report, classes=[Loop, SaveFailed])
        logger.lines.append(random.random())
        logger.report({"step": step})
    return loop, logger
