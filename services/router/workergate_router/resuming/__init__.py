"""These pure rules let a stream go on at another worker, so that its client sees one answer."""
