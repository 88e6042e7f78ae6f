"""What may not stand in an expression that is computed row by row."""

from rsqldb.binder.aggregates import NO_AGGREGATES
from rsqldb.binder.over import NO_OVER
from rsqldb.binder.windows import NO_WINDOWS

ROW_BY_ROW = (NO_AGGREGATES, NO_OVER, NO_WINDOWS)
