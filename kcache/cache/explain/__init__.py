"""Why a lookup missed: how the job differs from the nearest stored entry."""
