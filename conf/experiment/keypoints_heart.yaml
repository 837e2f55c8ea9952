# @package _global_
# Measures the left ventricle's volumes, beats and ejection fraction in apical views, for research only.
defaults:
  - override /task: keypoints

task:
  chambers:
    lv: { contour: curve-lv-endo }
  min_confidence: 0.3 # as a chamber's, so that pictures and lengths show only what it would count

data:
  demo_images: beating
