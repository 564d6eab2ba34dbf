from .patches import Patch
COMPILER = Patch(lambda: [])
