# A simulation of about the paper's size: 2,025 training and 4,165 test videos of 3 minutes on
# average, 88% of the test side background. That is 310 hours, and some 7 GB of MP4.
simulation:
  events: 15
  training_positives: 135
  training_background: 0
  test_positives: 33
  test_background: 3670
  shortest: 60
  longest: 400
