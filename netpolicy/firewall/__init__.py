"""The second layer: drop-only rules on one bridge, in a chain of our own, hooked first in mangle PREROUTING.

That one hook sees what a sandbox sends to the host, to a sibling and to the outside, before any chain of
Docker's or ufw's can accept it. The rules accept nothing, so they cannot open what another tool has closed.
"""
