"""Live inputs that are read on the nodes. The driver sees none of their events.

The commit order of a reader's step:

1. Poll the sources, decode, decide how far time has come, and drop what no query wants.
2. Append the rest to the journal, which an actor keeps in the state folder, on the driver's machine.
3. Send it to the worker at which its stream enters, and acknowledge to the sources.

A worker's snapshot holds the journal's offset of the last step that it took from each reader. A new epoch is
given the steps after those. The driver gets only counts, rejects and clock faults.
"""
