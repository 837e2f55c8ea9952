backend: none
_target_: taskzoo.engine.dashboards.base.Dashboard
