"""Written out, since a package that a Ray job ships as plain files has no metadata."""

VERSION = "0.3.0"
