"""A load shape decides when plays start. To add one, write a module here and list it below."""

from treeplay.replay.schedule.shapes.closed_loop import CLOSED
from treeplay.replay.schedule.shapes.rates import BURSTY, CONSTANT, POISSON
from treeplay.replay.schedule.shapes.recorded import RECORDED

# The key is the value of --arrival.
SHAPES = {shape.name: shape for shape in (CLOSED, POISSON, CONSTANT, BURSTY, RECORDED)}
