"""Keeps turns and faults in step, so that on any machine the faults are spread over all of the turns."""

import threading


class Pace:
    def __init__(self, turns, faults):
        self.abandoned = False
        self._share = turns / (faults + 1)
        self._started = 0
        self._allowed = self._share
        self._faults = faults
        self._changed = threading.Condition()

    def start_turns(self, count):
        """Wait until the faults have caught up. False if the run is abandoned."""
        with self._changed:
            self._changed.wait_for(lambda: self._started <= self._allowed or self.abandoned)
            self._started += count
            self._changed.notify_all()
        return not self.abandoned

    def let_turns_meet(self, fault, *, at_once, timeout):
        """Let the turns begin that this fault is to hit, and wait until some have."""
        with self._changed:
            self._allowed = float("inf") if fault == self._faults - 1 else (fault + 2) * self._share
            self._changed.notify_all()
            due = (fault + 1.3) * self._share
            self._changed.wait_for(lambda: at_once or self._started >= due or self.abandoned, timeout)

    def abandon(self):
        with self._changed:
            self.abandoned = True
            self._changed.notify_all()
