"""From a schedule to a loop nest. Only this makes loops."""
