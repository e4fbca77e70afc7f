"""Holds every private name of torch's that shapesafe uses. Any release of torch may drop one."""
