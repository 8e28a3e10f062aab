"""When plays start. To add a load shape, write a file beside these and list it here."""

from treeplay.replay.schedule.shapes.closed_loop import CLOSED
from treeplay.replay.schedule.shapes.rates import BURSTY, CONSTANT, POISSON
from treeplay.replay.schedule.shapes.recorded import RECORDED

# By the value of --arrival.
SHAPES = {shape.name: shape for shape in (CLOSED, POISSON, CONSTANT, BURSTY, RECORDED)}
