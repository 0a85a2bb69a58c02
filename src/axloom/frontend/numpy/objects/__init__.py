"""The stand-ins for everything but arrays and numbers: functions, globals, objects and modules."""
