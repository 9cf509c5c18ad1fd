from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_tsumugi", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="Submission",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("received_at", models.DateTimeField(auto_now_add=True, db_index=True)),
                ("led_to", models.TextField(default="")),
            ],
            options={"default_permissions": ()},
        )
    ]
