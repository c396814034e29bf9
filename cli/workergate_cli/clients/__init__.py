"""This package calls a control plane and its workers, as any client would."""
