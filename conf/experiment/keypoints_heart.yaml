# @package _global_
# The left ventricle in apical views, with its volumes, beats and ejection fraction. Research software.
defaults:
  - override /task: keypoints

task:
  chambers:
    lv: { contour: curve-lv-endo }
  min_confidence: 0.3 # as a chamber's, so that pictures and lengths show only what it would count

data:
  demo_images: beating
