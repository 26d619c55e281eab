"""A project whose other databases use back ends that the queue itself does not run on."""
