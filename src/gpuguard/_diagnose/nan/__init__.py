"""Says where a NaN or an infinity began, once the nan guard has noticed one.

`reporter` is the way in. It runs `origin_search`, which follows the bad values up the autograd graph, and
`origin_finding` puts what that reached into words. The guesses are in `nan_hints`, `bad_parameters`, `divergence`,
`batch_rows` and `later_lines`, and in `module_tree` where it names a module by its neighbours.
"""
