from treeplay.sim.batch import Stepper as Stepper  # noqa # FORWARD
