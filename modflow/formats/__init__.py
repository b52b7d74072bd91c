"""Write graphs to files for other programs, and read modflow's own JSON back.

`saving.py` picks the format by suffix. The text and the pictures are made in `render/`.
"""
